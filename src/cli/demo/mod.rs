//! `softefa demo`: something to try before there is a program of one's own.

pub mod hunt;
pub mod pingpong;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Which {
    /// libfabric's fi_pingpong, as server and client
    #[default]
    Pingpong,
    /// A hunt that finds the bug in a small program
    Hunt,
}
