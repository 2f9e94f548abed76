//! A checkpoint in one redb file.

use std::{
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableHandle};

use super::{
    Changes, Checkpoint, Claim, Header, failure,
    records::HEADER_KEY,
    storage::{Cause, Storage},
};
use crate::{Error, Reason, Result};

const FORMAT: u64 = 1;
/// Holds `format` and `owner`. Each watch has a table of its own beside it.
const ABOUT: TableDefinition<&str, &str> = TableDefinition::new("kube-vigil");
/// How long a handling that is on its way out gets to make its last save and give up its claim.
const HANDOVER: Duration = Duration::from_secs(3);

/// A [`Checkpoint`] in a local file, private to its user and locked while any clone lives.
///
/// A file that is damaged, newer than this release, locked, or from another cluster or query is
/// refused, and not a byte of it changes. If a save fails, as on a full disk, the file holds either
/// that save or the one before, and the next use opens it again.
#[derive(Clone, derive_more::Debug)]
#[debug("FileCheckpoint({path:?})")]
pub struct FileCheckpoint {
    path: Arc<Path>,
    shared: Arc<Mutex<Shared>>,
    /// By watch id. A handling holds the lock while it runs.
    claims: Arc<Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>>,
}

struct Shared {
    storage: Storage,
    /// Whose file this is. The first to ask gets a new one.
    owner: Option<String>,
    /// Whether the owner is a purpose that several watches serve, and not one watch.
    several: bool,
}

enum Purpose {
    OneWatch,
    Named(String),
    /// The queries of one command.
    Queries(Vec<String>),
}

impl FileCheckpoint {
    /// Opens or creates the file for one watch.
    pub async fn open(path: impl Into<PathBuf>) -> Result<Self> {
        Self::open_as(path.into(), Purpose::OneWatch).await
    }

    /// Opens or creates a file for several watches, each of which gets a clone. `purpose` stands
    /// for the whole set: a file made for another purpose is refused.
    pub async fn open_shared(path: impl Into<PathBuf>, purpose: &str) -> Result<Self> {
        Self::open_as(path.into(), Purpose::Named(purpose.into())).await
    }

    /// Like [`open_shared`](Self::open_shared), but queries may have been added to the file's set,
    /// or left out of it. What was saved for one that is left out stays.
    pub(crate) async fn open_for_queries(path: PathBuf, queries: Vec<String>) -> Result<Self> {
        Self::open_as(path, Purpose::Queries(queries)).await
    }

    async fn open_as(path: PathBuf, purpose: Purpose) -> Result<Self> {
        let path: Arc<Path> = path.into();
        let location = path.clone();
        let shared = blocking("use", &path, move || {
            let mut storage = Storage::open(&location)?;
            let owner = storage.database()?.map(read_owner).transpose()?;
            let several = !matches!(purpose, Purpose::OneWatch);
            let mut shared = Shared { storage, owner, several };
            match purpose {
                Purpose::OneWatch => {}
                Purpose::Named(purpose) => shared.own(&purpose)?,
                Purpose::Queries(mut queries) => {
                    queries.sort();
                    let purpose = queries.join(" and ");
                    shared.owner.take_if(|owner| is_nested(owner, &purpose));
                    shared.own(&purpose)?;
                }
            }
            Ok(shared)
        });
        Ok(Self { shared: Arc::new(Mutex::new(shared.await?)), path, claims: Arc::default() })
    }

    /// Refuses a watch that a running handling has. The faster would mark work as done for both.
    pub(super) async fn claim(&self, watch: &str) -> Result<Claim> {
        let lock = self.claims.lock().entry(watch.into()).or_default().clone();
        let guard = tokio::time::timeout(HANDOVER, lock.lock_owned()).await.map_err(|_| {
            failure(format!(
                "cannot use the checkpoint {}: another handler of the same query is using it; \
                 give each a file of its own",
                self.path.display()
            ))
        })?;
        let shared = self.shared.clone();
        let header = blocking("use", &self.path, move || shared.lock().any_header()).await?;
        let cluster = header.as_deref().map(Header::decode).transpose()?.map(|it| it.cluster);
        Ok(Claim { _guard: Some(guard), cluster })
    }
}

/// Whether one of these two sets of queries holds the other. Each query starts with its path.
fn is_nested(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|set| {
        set.split(" and /").map(|query| query.trim_start_matches('/')).collect::<BTreeSet<_>>()
    });
    one.is_subset(&other) || other.is_subset(&one)
}

impl Checkpoint for FileCheckpoint {
    type Error = Error;

    async fn load(&self, watch: &str) -> Result<Vec<(String, String)>> {
        let (shared, watch) = (self.shared.clone(), watch.to_owned());
        blocking("use", &self.path, move || shared.lock().load(&watch)).await
    }

    async fn save(&self, watch: &str, changes: Vec<(String, Option<String>)>) -> Result<()> {
        let (shared, watch) = (self.shared.clone(), watch.to_owned());
        blocking("save", &self.path, move || shared.lock().save(&watch, &changes)).await
    }
}

impl Shared {
    fn own(&mut self, claimant: &str) -> Result<(), Cause> {
        match self.owner.get_or_insert_with(|| claimant.into()) {
            owner if owner == claimant => Ok(()),
            owner => Err(format!("it is for another query: {owner}, not {claimant}").into()),
        }
    }

    /// The name of the watch's table, if it may use this file.
    fn admit(&mut self, watch: &str) -> Result<String, Cause> {
        let table = format!("watch {watch}");
        if !self.several {
            self.own(&table)?;
        }
        Ok(table)
    }

    fn load(&mut self, watch: &str) -> Result<Vec<(String, String)>, Cause> {
        let name = self.admit(watch)?;
        let Some(database) = self.storage.database()? else { return Ok(Vec::new()) };
        let table =
            match database.begin_read()?.open_table(TableDefinition::<&str, &str>::new(&name)) {
                Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
                table => table?,
            };
        let mut pairs = Vec::new();
        for pair in table.iter()? {
            let (key, value) = pair?;
            pairs.push((key.value().into(), value.value().into()));
        }
        Ok(pairs)
    }

    /// The header of any watch that the file has.
    fn any_header(&mut self) -> Result<Option<String>, Cause> {
        let Some(database) = self.storage.database()? else { return Ok(None) };
        let transaction = database.begin_read()?;
        for table in transaction.list_tables()? {
            let table = transaction.open_table(TableDefinition::<&str, &str>::new(table.name()))?;
            if let Some(header) = table.get(HEADER_KEY)? {
                return Ok(Some(header.value().into()));
            }
        }
        Ok(None)
    }

    fn save(&mut self, watch: &str, changes: &Changes) -> Result<(), Cause> {
        let name = self.admit(watch)?;
        let saved_owner = self.storage.database()?.map(read_owner).transpose()?;
        let owner = if self.owner == saved_owner { None } else { self.owner.as_deref() };
        self.storage.write(|database| {
            let mut transaction = database.begin_write()?;
            // Otherwise redb takes damage to the last commit for a crash, and quietly drops it.
            transaction.set_two_phase_commit(true);
            if let Some(owner) = owner {
                let mut about = transaction.open_table(ABOUT)?;
                about.insert("format", &*FORMAT.to_string())?;
                about.insert("owner", owner)?;
            }
            let mut table = transaction.open_table(TableDefinition::<&str, &str>::new(&name))?;
            for (key, value) in changes {
                match value {
                    Some(value) => table.insert(&**key, &**value)?,
                    None => table.remove(&**key)?,
                };
            }
            drop(table);
            Ok(transaction.commit()?)
        })
    }
}

fn read_owner(database: &Database) -> Result<String, Cause> {
    const FOREIGN: &str = "it is a database, but not a checkpoint";
    let about = database.begin_read()?.open_table(ABOUT).map_err(|_| FOREIGN)?;
    let format: u64 = about.get("format")?.ok_or(FOREIGN)?.value().parse().map_err(|_| FOREIGN)?;
    if format > FORMAT {
        let cause =
            format!("it has format {format}, from a newer release; this one reads {FORMAT}");
        return Err(cause.into());
    }
    Ok(about.get("owner")?.ok_or(FOREIGN)?.value().into())
}

async fn blocking<T: Send + 'static>(
    verb: &str,
    path: &Path,
    work: impl FnOnce() -> Result<T, Cause> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| {
        Err(if error.is_panic() { "it is damaged" } else { "the runtime is shutting down" }.into())
    });
    outcome.map_err(|cause| {
        let error = failure(format!("cannot {verb} the checkpoint {}: {cause}", path.display()))
            .with_source(&*cause);
        match cause.downcast_ref().map(std::io::Error::kind) {
            Some(std::io::ErrorKind::WouldBlock) => error.because(Reason::CheckpointLocked),
            _ => error,
        }
    })
}

#[cfg(test)]
mod tests;
