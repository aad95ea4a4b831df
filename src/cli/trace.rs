//! Trace files, as the adapter writes them: a line `[`, then one event and a comma on each line.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::efa::check_trace_file;
use crate::error::{Context, Result};

/// Empties the file, and returns a path to it that holds in any directory.
pub fn start(path: &Path) -> Result<PathBuf> {
    ensure!(
        path.is_file() || !path.exists(),
        libc::EINVAL,
        "a trace needs a regular file, and {path:?} is not one"
    );
    check_trace_file(path)
        .and_then(|()| fs::write(path, "[\n"))
        .and_then(|()| path.canonicalize())
        .context(format_args!("cannot write {path:?}"))
}

/// Skips a line that was cut short.
pub fn events(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Value>>> {
    let parse =
        |line: Vec<u8>| serde_json::from_slice(line.strip_suffix(b",")?).ok().filter(Value::is_object);
    Ok(BufReader::new(File::open(path)?).split(b'\n').filter_map(move |line| line.map(parse).transpose()))
}

/// Makes it strictly valid JSON. It becomes a new file, out of reach of processes that still append.
pub fn finish(path: &Path) -> Result<()> {
    let draft = path.with_file_name(format!(".softefa-trace-{}", std::process::id()));
    let rewrite = || {
        let mut out = BufWriter::new(File::create_new(&draft)?);
        out.get_ref().set_permissions(path.metadata()?.permissions())?;
        out.write_all(b"[")?;
        for (index, event) in events(path)?.enumerate() {
            write!(out, "{}\n{}", if index == 0 { "" } else { "," }, event?)?;
        }
        out.write_all(b"\n]\n")?;
        out.flush()?;
        fs::rename(&draft, path)
    };
    rewrite()
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .context(format_args!("cannot close the list in {path:?}, which Perfetto opens all the same"))
}
