use std::{collections::BTreeMap, fs};

use super::*;
use crate::checkpoint::Saved;

fn pairs(count: usize) -> BTreeMap<String, String> {
    (0..count).map(|n| (format!("object/ns/name-{n}"), format!("value {n}"))).collect()
}

async fn write(path: &Path, pairs: &BTreeMap<String, String>) {
    let changes = pairs.iter().map(|(key, value)| (key.clone(), Some(value.clone())));
    FileCheckpoint::open(path).await.unwrap().save("w", changes.collect()).await.unwrap();
}

async fn read(path: &Path, watch: &str) -> Result<BTreeMap<String, String>> {
    Ok(FileCheckpoint::open(path).await?.load(watch).await?.into_iter().collect())
}

async fn assert_refused(path: &Path, watch: &str, cause: &str) {
    let before = fs::read(path).unwrap();
    let error = read(path, watch).await.unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
    assert!(fs::read(path).unwrap() == before, "the file changed");
}

#[tokio::test]
async fn keeps_changes_in_a_private_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    write(&path, &pairs(3)).await;
    let file = FileCheckpoint::open(&path).await.unwrap();
    file.save("w", vec![("object/ns/name-2".into(), None)]).await.unwrap();
    assert_refused(&path, "w", "locked").await;
    drop(file);
    assert_eq!(read(&path, "w").await.unwrap(), pairs(2));
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
}

#[tokio::test]
async fn foreign_files_are_refused_untouched() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    write(&path, &pairs(3)).await;
    assert_refused(&path, "other", "another query").await;

    let database = Database::open(&path).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(ABOUT).unwrap().insert("format", "2").unwrap();
    transaction.commit().unwrap();
    drop(database);
    assert_refused(&path, "w", "newer release").await;

    fs::write(&path, "my notes\n").unwrap();
    assert_refused(&path, "w", "not a checkpoint").await;
    fs::remove_file(&path).unwrap();
    drop(Database::create(&path).unwrap());
    assert_refused(&path, "w", "not a checkpoint").await;
}

#[tokio::test]
async fn damage_is_refused_or_harmless() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    write(&path, &pairs(10)).await;
    // As `kill -9` leaves it, and as a clean exit does.
    let file = FileCheckpoint::open(&path).await.unwrap();
    file.save("w", pairs(200).into_iter().map(|(k, v)| (k, Some(v))).collect()).await.unwrap();
    let crashed = fs::read(&path).unwrap();
    drop(file);
    let mut refusals = 0;
    for image in [crashed, fs::read(&path).unwrap()] {
        let used: Vec<usize> = (0..image.len()).filter(|&at| image[at] != 0).collect();
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut bytes = image.clone();
            match seed % 4 {
                0 => bytes.truncate(rng.usize(1..image.len())),
                1 => bytes[rng.usize(..320)] ^= rng.u8(1..),
                _ => bytes[used[rng.usize(..used.len())]] ^= rng.u8(1..),
            }
            fs::write(&path, &bytes).unwrap();
            match read(&path, "w").await {
                Ok(found) => assert!(found == pairs(200), "seed {seed}: {} keys", found.len()),
                Err(_) => refusals += 1,
            }
            assert!(fs::read(&path).unwrap() == bytes, "seed {seed}: the file changed");
        }
    }
    assert!(refusals > 50, "{refusals}");
}

/// The command wrote this file when format 1 was new. Every later release must read it.
#[tokio::test]
async fn format_1_opens() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    fs::write(&path, zstd::decode_all(&include_bytes!("format-1.redb.zst")[..]).unwrap()).unwrap();
    let query = "/api/v1/namespaces/default/configmaps";
    let file = FileCheckpoint::open_shared(&path, query).await.unwrap();
    let saved = Saved::decode(file.load("722c8667ea03").await.unwrap(), query).unwrap();
    let keys: Vec<_> = saved.records.iter().map(|record| record.identity.key()).collect();
    assert_eq!(keys, [("default", "first"), ("default", "second")]);
    assert!(saved.resume_version().is_some());
}
