/* Each rank sends its number to the next. */
#include <mpi.h>

int main(int argc, char **argv)
{
	int rank, size, got;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	int before = (rank + size - 1) % size;
	MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % size, 0, &got, 1, MPI_INT, before, 0, MPI_COMM_WORLD,
		     MPI_STATUS_IGNORE);
	MPI_Finalize();
	return got != before;
}
