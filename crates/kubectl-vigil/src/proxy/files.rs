//! Writes the files that let a client in.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::Context;
use tempfile::NamedTempFile;

#[derive(PartialEq)]
enum Readers {
    Owner,
    Pod,
}

/// Only its owner can read it.
pub fn write_private(path: &Path, contents: &str) -> anyhow::Result<()> {
    write(path, contents, Readers::Owner)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// In a directory with the setgid bit, its group can read it too. A pod's `fsGroup` sets that bit,
/// so that containers of different users can share a volume.
pub fn write_for_pod(path: &Path, contents: &str) -> anyhow::Result<()> {
    write(path, contents, Readers::Pod).with_context(|| format!("cannot write {}", path.display()))
}

/// In one step, so that no reader sees half of it. The temporary file has mode 0600 from the start.
#[cfg_attr(not(unix), allow(unused_variables))]
fn write(path: &Path, contents: &str, readers: Readers) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut draft = NamedTempFile::new_in(directory)?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        const SETGID: u32 = 0o2000;
        if readers == Readers::Pod && fs::metadata(directory)?.permissions().mode() & SETGID != 0 {
            draft.as_file().set_permissions(fs::Permissions::from_mode(0o640))?;
        }
    }
    draft.write_all(contents.as_bytes())?;
    draft.as_file().sync_data()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}
