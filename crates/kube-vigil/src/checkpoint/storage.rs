//! The locked file under a [`FileCheckpoint`](super::FileCheckpoint).
//!
//! redb writes to a file when it opens it. So until the first save, which comes after every
//! check has passed, redb sees only a copy in memory.

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{Read, Seek},
    path::{Path, PathBuf},
};

use redb::{
    BackendError, Database, StorageBackend,
    backends::{FileBackend, InMemoryBackend},
};

/// Why the file cannot be used, as the end of a sentence about it.
pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

const REDB_MAGIC: &[u8] = b"redb\x1a\n\xa9\r\n";
const CACHE_BYTES: usize = 2 << 20;

pub(super) struct Storage {
    database: Access,
    path: PathBuf,
    file: File,
    /// The empty file that ours replaced. Another process may have opened it just before.
    replaced: Option<File>,
}

enum Access {
    Empty,
    Copy(Database),
    Writable(Database),
}

impl Storage {
    /// A missing file is created empty, so that there is something to lock.
    pub(super) fn open(path: &Path) -> Result<Self, Cause> {
        let file = private().create(true).open(path)?;
        if !file.metadata()?.is_file() {
            return Err("it is not a regular file".into());
        }
        lock(&file)?;
        let database = match file.metadata()?.len() {
            0 => Access::Empty,
            _ => Access::Copy(copy(&file)?),
        };
        Ok(Self { database, path: fs::canonicalize(path)?, file, replaced: None })
    }

    pub(super) fn database(&self) -> Option<&Database> {
        match &self.database {
            Access::Empty => None,
            Access::Copy(database) | Access::Writable(database) => Some(database),
        }
    }

    pub(super) fn write(
        &mut self,
        commit: impl FnOnce(&Database) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        match &self.database {
            Access::Writable(database) => commit(database),
            Access::Empty => self.create(commit),
            Access::Copy(_) => {
                make_private(&self.file);
                self.database = Access::Writable(writable(&self.file)?);
                self.write(commit)
            }
        }
    }

    /// The first commit is made beside the file, so that a crash cannot leave half a database.
    fn create(&mut self, commit: impl FnOnce(&Database) -> Result<(), Cause>) -> Result<(), Cause> {
        let mut draft = self.path.clone().into_os_string();
        draft.push(".kube-vigil-draft");
        let _ = fs::remove_file(&draft);
        let build = || -> Result<_, Cause> {
            let file = private().create_new(true).open(&draft)?;
            lock(&file)?;
            let database = writable(&file)?;
            commit(&database)?;
            fs::rename(&draft, &self.path)?;
            Ok((file, database))
        };
        let (file, database) = build().inspect_err(|_| _ = fs::remove_file(&draft))?;
        self.replaced = Some(std::mem::replace(&mut self.file, file));
        self.database = Access::Writable(database);
        #[cfg(unix)]
        if let Some(directory) = self.path.parent() {
            File::open(directory)?.sync_all()?;
        }
        Ok(())
    }
}

impl Drop for Storage {
    /// A child process that is being started holds a copy of the descriptor, and with it the lock.
    fn drop(&mut self) {
        self.database = Access::Empty;
        let _ = self.file.unlock();
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Only the owner can do this. On a volume that several users share, the mode stays.
fn make_private(_file: &File) {
    #[cfg(unix)]
    let _ = _file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
}

fn lock(file: &File) -> Result<(), Cause> {
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => "it is locked by another process or watch".into(),
        TryLockError::Error(error) => format!("it cannot be locked: {error}").into(),
    })
}

fn copy(mut file: &File) -> Result<Database, Cause> {
    let mut magic = [0; REDB_MAGIC.len()];
    if file.read_exact(&mut magic).is_err() || magic != REDB_MAGIC {
        return Err("it is damaged, or not a checkpoint".into());
    }
    file.rewind()?;
    let memory = InMemoryBackend::new();
    memory.set_len(file.metadata()?.len())?;
    let (mut chunk, mut offset) = (vec![0; 64 * 1024], 0);
    while let length @ 1.. = file.read(&mut chunk)? {
        memory.write(offset, &chunk[..length])?;
        offset += length as u64;
    }
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder.create_with_backend(memory).map_err(|error| format!("it is damaged: {error}").into())
}

fn writable(file: &File) -> Result<Database, Cause> {
    let backend = AlreadyLocked(FileBackend::new(file.try_clone()?));
    // The same repair as on the copy, so that the file holds what was loaded.
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    Ok(builder.create_with_backend(backend)?)
}

/// redb's file access without its locking, which would release ours.
#[derive(Debug)]
struct AlreadyLocked(FileBackend);

impl StorageBackend for AlreadyLocked {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.write(offset, data)
    }
}
