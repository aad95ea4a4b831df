//! `softefa query`.

use crate::error::Result;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _json: bool) -> Result<()> {
    Err(err!(libc::ENOSYS, "this build has no query"))
}
