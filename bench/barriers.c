/* Prints the milliseconds that 1,000 MPI barriers take. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	int rank;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Barrier(MPI_COMM_WORLD);

	double began = MPI_Wtime();

	for (int i = 0; i < 1000; i++)
		MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%.4g\n", (MPI_Wtime() - began) * 1e3);
	return MPI_Finalize();
}
