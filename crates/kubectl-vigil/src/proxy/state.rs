//! The file in which a sidecar keeps its identity from one start to the next.

use std::{fmt::Display, fs, io, path::Path};

use super::{files::write_private, identity::Identity};
use crate::exit::Failure;

/// None if there is no such file.
pub fn load(path: &Path) -> Result<Option<Identity>, Failure> {
    let refuse = |problem: &dyn Display| {
        Failure::error(format!("cannot use {}: {problem}", path.display())).remedy(
            "remove it to start afresh; running clients must then load their settings again",
        )
    };
    let mut file = match fs::File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file.map_err(|error| refuse(&error))?,
    };
    // Whoever could plant or read it would have the user's rights in the cluster.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let about = file.metadata().map_err(|error| refuse(&error))?;
        if about.uid() != rustix::process::geteuid().as_raw() || about.mode() & 0o007 != 0 {
            return Err(refuse(&"it belongs to another user, or is open to all"));
        }
    }
    let mut json = Vec::new();
    io::Read::read_to_end(&mut file, &mut json).map_err(|error| refuse(&error))?;
    Identity::parse(&json).map(Some).ok_or_else(|| refuse(&"it is damaged"))
}

pub fn save(path: &Path, identity: &Identity) -> anyhow::Result<()> {
    write_private(path, &format!("{:#}\n", serde_json::to_value(identity)?))
}
