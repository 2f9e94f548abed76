//! Finds manifest files, and reads their bytes.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use super::documents::SIZE_LIMIT;
use crate::{Error, ErrorKind, Result};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// The path itself, unless it is a directory.
pub(crate) fn at(path: &Path, is_recursive: bool) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|cause| unreadable(path, &cause))?;
    entries.sort();
    let mut files = Vec::new();
    for entry in entries.into_iter().filter(|entry| !is_hidden(entry)) {
        // A link could lead back up.
        if is_recursive && entry.is_dir() && !entry.is_symlink() {
            files.extend(at(&entry, true)?);
        } else if !entry.is_dir() && has_known_extension(&entry) {
            files.push(entry);
        }
    }
    Ok(files)
}

/// Reads one byte more than the limit at most, which is enough to refuse the file.
pub(crate) fn contents(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| unreadable(path, &cause))?;
    Ok(bytes)
}

/// Editors and archivers leave hidden files with the same endings, such as `._app.yaml`.
fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn has_known_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    Error::caused_by(ErrorKind::InvalidInput, format!("cannot read {}", path.display()), cause)
}
