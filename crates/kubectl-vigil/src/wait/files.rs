//! `wait -f`: reads the files, or stdin.

use std::{io::Read, path::PathBuf};

use kube_vigil::Manifest;

use crate::exit::Failure;

/// One more than a manifest may have, so that it is refused and not cut short.
const STDIN_LIMIT: u64 = (64 << 20) + 1;

/// It reads on a thread, because stdin or a pipe may block.
pub async fn read(paths: Vec<PathBuf>, is_recursive: bool) -> Result<Vec<Manifest>, Failure> {
    let read_all = move || {
        let mut manifests = Vec::new();
        for path in paths {
            manifests.extend(match path.to_str() {
                Some("-") => from_stdin()?,
                Some(url) if url.starts_with("http://") || url.starts_with("https://") => {
                    return Err(Failure::usage("-f takes no URL")
                        .remedy("pipe it in: curl -fsSL URL | kubectl vigil wait -f -"));
                }
                _ if is_recursive => Manifest::read_recursively(&path)?,
                _ => Manifest::read(&path)?,
            });
        }
        Ok(manifests)
    };
    tokio::task::spawn_blocking(read_all).await.map_err(Failure::error)?
}

fn from_stdin() -> Result<Vec<Manifest>, Failure> {
    let mut text = Vec::new();
    let read = std::io::stdin().take(STDIN_LIMIT).read_to_end(&mut text);
    read.map_err(|error| Failure::error(format!("cannot read stdin: {error}")))?;
    Ok(Manifest::parse("stdin", text)?)
}
