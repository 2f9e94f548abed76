//! The locked file under a [`FileCheckpoint`](super::FileCheckpoint).
//!
//! redb writes to a file when it opens it. So until the first save, which comes after every
//! check has passed, redb sees only a copy in memory.
//!
//! Only the file itself is ever written. In a container it may be a mount point, which cannot be
//! replaced, or lie in a directory that is read-only.

use std::{
    fs::{File, OpenOptions, TryLockError},
    io::{Read, Seek, SeekFrom, Write},
    path::Path,
    sync::Arc,
};

use redb::{
    BackendError, Database, StorageBackend,
    backends::{FileBackend, InMemoryBackend},
};

/// Why the file cannot be used, as the end of a sentence about it.
pub(super) type Cause = Box<dyn std::error::Error + Send + Sync>;

const REDB_MAGIC: &[u8; 9] = b"redb\x1a\n\xa9\r\n";
/// Stands in for redb's magic number until the first save is whole. Such a file counts as empty.
const DRAFT_MAGIC: &[u8; 9] = b"drafting\n";
const CACHE_BYTES: usize = 2 << 20;

pub(super) struct Storage {
    access: Access,
    file: File,
}

enum Access {
    /// The file is yet to be read. So it is after a failed write, when redb refuses to go on.
    Closed,
    Empty,
    Copy(Database),
    Writable(Database),
}

impl Storage {
    /// A missing file is created empty, so that there is something to lock.
    pub(super) fn open(path: &Path) -> Result<Self, Cause> {
        if path.is_dir() {
            return Err("it is a directory; name a file inside it".into());
        }
        let file = private().create(true).open(path)?;
        if !file.metadata()?.is_file() {
            return Err("it is not a regular file".into());
        }
        lock(&file)?;
        // This makes a new file's name durable. Some volumes cannot sync a directory.
        if let Some(directory) = path.canonicalize()?.parent() {
            let _ = File::open(directory).and_then(|directory| directory.sync_all());
        }
        Ok(Self { access: Access::Closed, file })
    }

    /// There is none before the first save.
    pub(super) fn database(&mut self) -> Result<Option<&Database>, Cause> {
        if let Access::Closed = self.access {
            self.access = read(&self.file)?;
        }
        Ok(match &self.access {
            Access::Closed | Access::Empty => None,
            Access::Copy(database) | Access::Writable(database) => Some(database),
        })
    }

    pub(super) fn write(
        &mut self,
        commit: impl FnOnce(&Database) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.database()?;
        let database = match std::mem::replace(&mut self.access, Access::Closed) {
            Access::Writable(database) => database,
            Access::Copy(_) => writable(&self.file)?,
            Access::Closed | Access::Empty => return create(&self.file, commit),
        };
        commit(&database)?;
        self.access = Access::Writable(database);
        Ok(())
    }
}

impl Drop for Storage {
    /// A child process that is being started holds a copy of the descriptor, and with it the lock.
    fn drop(&mut self) {
        self.access = Access::Closed;
        let _ = self.file.unlock();
    }
}

/// The first commit is made in memory, and its magic number is written last. So a crash cannot
/// leave half a database.
fn create(
    mut file: &File,
    commit: impl FnOnce(&Database) -> Result<(), Cause>,
) -> Result<(), Cause> {
    let memory = Arc::new(InMemoryBackend::new());
    commit(&open_database(memory.clone())?)?;
    let mut image = vec![0; memory.len()?.try_into()?];
    memory.read(0, &mut image)?;
    let (magic, rest) = image.split_at(REDB_MAGIC.len());
    make_private(file);
    file.set_len(0)?;
    for (offset, bytes) in [(0, &DRAFT_MAGIC[..]), (magic.len(), rest), (0, magic)] {
        file.seek(SeekFrom::Start(offset as u64))?;
        file.write_all(bytes)?;
        file.sync_all()?;
    }
    Ok(())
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
        TryLockError::WouldBlock => std::io::Error::new(
            std::io::ErrorKind::WouldBlock,
            "it is locked by another process or watch",
        )
        .into(),
        TryLockError::Error(error) => format!("it cannot be locked: {error}").into(),
    })
}

fn read(mut file: &File) -> Result<Access, Cause> {
    let mut magic = Vec::new();
    file.rewind()?;
    file.take(REDB_MAGIC.len() as u64).read_to_end(&mut magic)?;
    // `echo > FILE` is a common way to make a file to mount.
    let is_blank = magic.len() < REDB_MAGIC.len() && magic.trim_ascii().is_empty();
    if is_blank || magic == DRAFT_MAGIC {
        return Ok(Access::Empty);
    }
    if magic != REDB_MAGIC {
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
    let copy =
        open_database(Arc::new(memory)).map_err(|error| format!("it is damaged: {error}"))?;
    Ok(Access::Copy(copy))
}

fn writable(file: &File) -> Result<Database, Cause> {
    make_private(file);
    open_database(Arc::new(FileBackend::new(file.try_clone()?)))
}

/// The file gets the same repair as its copy, so that it holds what was loaded.
fn open_database(backend: Arc<dyn StorageBackend>) -> Result<Database, Cause> {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    Ok(builder.create_with_backend(BorrowedBackend(backend))?)
}

/// redb's access to storage without its locking and closing, which would release our lock.
#[derive(Debug)]
struct BorrowedBackend(Arc<dyn StorageBackend>);

impl StorageBackend for BorrowedBackend {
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
