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

#[tokio::test]
async fn a_blank_file_or_an_unfinished_first_save_is_a_first_start_and_is_written_in_place() {
    let directory = tempfile::tempdir().unwrap();
    let (path, mounted) = (directory.path().join("state"), directory.path().join("mounted"));
    fs::write(&path, "").unwrap();
    // Like a mount, the link would keep the old file if a new one were renamed into place.
    fs::hard_link(&path, &mounted).unwrap();
    for contents in ["", "\n", "\r\n", "drafting\nhalf a database"] {
        fs::write(&path, contents).unwrap();
        assert_eq!(read(&path, "w").await.unwrap(), pairs(0));
        write(&path, &pairs(3)).await;
        assert_eq!(read(&mounted, "w").await.unwrap(), pairs(3), "{contents:?}");
    }
    let error = FileCheckpoint::open(directory.path()).await.unwrap_err();
    assert!(error.to_string().contains("it is a directory"), "{error}");
}

#[tokio::test]
async fn after_a_failed_save_the_file_is_opened_again() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    let changes = |count| pairs(count).into_iter().map(|(key, value)| (key, Some(value))).collect();
    let file = FileCheckpoint::open(&path).await.unwrap();
    file.save("w", changes(1)).await.unwrap();
    file.save("w", changes(2)).await.unwrap();
    // While the file is gone from under it, redb's reads fail. Its cache is too small to hide that.
    file.save("w", changes(60_000)).await.unwrap();
    let image = fs::read(&path).unwrap();
    fs::write(&path, "").unwrap();
    file.save("w", changes(60_001)).await.unwrap_err();
    fs::write(&path, image).unwrap();
    file.save("w", vec![("last".into(), Some("1".into()))]).await.unwrap();
    assert_eq!(file.load("w").await.unwrap().len(), 60_001);
}

#[tokio::test]
async fn queries_may_be_added_or_left_out_but_not_swapped() {
    let directory = tempfile::tempdir().unwrap();
    let open = async |queries: &str| {
        let queries = queries.split(' ').map(Into::into).collect();
        FileCheckpoint::open_for_queries(directory.path().join("state"), queries).await
    };
    let one = vec![("key".to_owned(), "value".to_owned())];
    open("/b").await.unwrap().save("b", vec![("key".into(), Some("value".into()))]).await.unwrap();
    for queries in ["/b /a", "/a", "/c /a /b"] {
        let file = open(queries).await.unwrap();
        assert_eq!(file.load("b").await.unwrap(), one);
        file.save("a", Vec::new()).await.unwrap();
    }
    for queries in ["/d", "/a /b /d"] {
        assert!(open(queries).await.unwrap_err().to_string().contains("another query"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_is_claimed_by_one_handling_at_a_time() {
    let directory = tempfile::tempdir().unwrap();
    let file = FileCheckpoint::open_shared(directory.path().join("state"), "test").await.unwrap();
    let (first, _other) = (file.claim("w").await.unwrap(), file.claim("other").await.unwrap());
    let error = file.clone().claim("w").await.err().unwrap();
    assert!(error.to_string().contains("another handler of the same query"), "{error}");
    drop(first);
    file.clone().claim("w").await.unwrap();
}
