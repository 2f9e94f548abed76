//! Completes `kubectl vigil`, by kubectl's convention for plugins.
//!
//! The arguments are the words so far, of which the last is being typed. The answer is a candidate
//! on each line, and then a number that tells the shell what to do if there is none.

use std::{collections::BTreeSet, io::Write, time::Duration};

use clap::{Arg, Command, FromArgMatches};
use kube_vigil::{ApiKind, Client};
use tokio::time::timeout;

use crate::{
    args::{ConnectionArgs, in_default_namespace},
    exit::{self, Outcome},
    output, terminal,
};

/// A shell that waits longer seems to hang.
const SERVER_PATIENCE: Duration = Duration::from_secs(3);
const OFFER_FILES: u8 = 0;
const OFFER_NOTHING: u8 = 4;

pub async fn run(mut grammar: Command) -> Outcome {
    let mut words: Vec<_> =
        std::env::args_os().skip(2).map(|word| word.to_string_lossy().into_owned()).collect();
    let typed = words.pop().unwrap_or_default();
    grammar.build();
    let candidates = timeout(SERVER_PATIENCE, candidates(&grammar, &words, &typed)).await;
    let candidates = candidates.unwrap_or(Some(Vec::new()));
    let mut answer = String::new();
    // kubectl's scripts put `--flag=` back before each value.
    let start = match typed.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => value,
        _ => &typed,
    };
    for candidate in candidates.iter().flatten().filter(|it| it.starts_with(start)) {
        answer += &format!("{}\n", terminal::escape(candidate));
    }
    answer += &format!(":{}\n", if candidates.is_some() { OFFER_NOTHING } else { OFFER_FILES });
    output::stdout::outcome(std::io::stdout().write_all(answer.as_bytes()).map(|()| Ok(exit::DONE)))
}

/// There are none where a file's name belongs.
async fn candidates(grammar: &Command, words: &[String], typed: &str) -> Option<Vec<String>> {
    let (mut command, mut operands, mut awaiting) = (grammar, Vec::new(), None);
    for word in words {
        if awaiting.take().is_some() {
            continue;
        }
        if word == "--" {
            return None;
        } else if word.starts_with('-') {
            awaiting = flag(command, word)
                .filter(|flag| !flag.is_require_equals_set() && flag.get_action().takes_values());
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
        } else {
            operands.push(word.as_str());
        }
    }
    let client = async || {
        let matches = grammar
            .clone()
            .ignore_errors(true)
            .try_get_matches_from([String::new()].iter().chain(words));
        ConnectionArgs::from_arg_matches(&matches.ok()?).ok()?.connect().await.ok()
    };
    let with_value = typed.split_once('=').and_then(|(name, _)| flag(command, name));
    Some(match awaiting.or(with_value) {
        Some(flag) if flag.get_value_names().is_some_and(|names| names[0].contains("FILE")) => {
            return None;
        }
        Some(flag) if flag.get_id() == "namespace" => {
            names(client().await, ApiKind::cluster_scoped("v1", "Namespace", "namespaces")).await
        }
        Some(flag) => values(flag),
        None if typed.starts_with('-') => {
            let flags = command.get_arguments().filter(|flag| !flag.is_hide_set());
            flags.filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect()
        }
        None if command.has_subcommands() => {
            command.get_subcommands().map(|it| it.get_name().into()).collect()
        }
        None => match command.get_name() {
            "proxy" => return None,
            "completion" => command.get_positionals().flat_map(values).collect(),
            name => {
                objects(client().await, name == "logs", &operands, typed).await.unwrap_or_default()
            }
        },
    })
}

fn flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

fn values(flag: &Arg) -> Vec<String> {
    match flag.get_long() {
        Some("for" | "fail-on") => ["ready", "create", "delete"].map(Into::into).into(),
        _ => flag.get_possible_values().iter().map(|value| value.get_name().into()).collect(),
    }
}

/// Resources first, and then the names of their objects. For logs, a first word is a pod's name.
async fn objects(
    client: Option<Client>,
    is_for_logs: bool,
    operands: &[&str],
    typed: &str,
) -> Option<Vec<String>> {
    let client = client?;
    let names_of = async |resource: &str| {
        Some(names(Some(client.clone()), client.resolve(resource).await.ok()?).await)
    };
    match (typed.split_once('/'), operands.first()) {
        (Some((resource, _)), _) => Some(
            names_of(resource).await?.iter().map(|name| format!("{resource}/{name}")).collect(),
        ),
        (None, Some(resource)) if !resource.contains('/') => names_of(resource).await,
        (None, None) if is_for_logs => names_of("pods").await,
        _ => {
            let resources: BTreeSet<_> =
                client.served_kinds().await.ok()?.iter().map(ApiKind::resource).collect();
            Some(resources.into_iter().collect())
        }
    }
}

async fn names(client: Option<Client>, kind: ApiKind) -> Vec<String> {
    let Some(client) = client else { return Vec::new() };
    let query = in_default_namespace(&client, kind).metadata_only();
    query.list().await.iter().flatten().map(|object| object.name().into()).collect()
}
