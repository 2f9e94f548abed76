//! The flags of `wait`.

use std::{path::PathBuf, time::Duration};

use kube_vigil::{
    Client, Manifest, Query, WaitFiles,
    wait::{Condition, Rules, Wait, ready},
};

use crate::{
    args::{TargetArgs, Untyped, duration},
    output::{Format, FormatParser},
};

const AFTER_HELP: &str = "\
Conditions:
  ready                     rolled out, complete, bound and so on, as is right for the kind
  condition=TYPE[=STATUS]   an entry of status.conditions; STATUS is True unless given
  phase=PHASE               status.phase
  jsonpath={PATH}[=VALUE]   the path finds that value, or anything; also != and ={OTHER_PATH}
  create, delete            the object exists, or is gone

  For a rollout, use ready. The old pods can meet condition=Available and condition=Ready.

Examples:
  # Gate a deployment, and learn why if it fails
  kubectl apply -f deploy/ && kubectl vigil wait -f deploy/ --timeout 10m

  # One rollout
  kubectl vigil wait deployment/web --for ready

  # Run a Job to its end, with its output
  kubectl vigil wait job/build --for ready --logs

Exit codes:
  0 met, 1 error or gave up, 2 usage, 3 failed, stuck or vanished, 4 timeout";

const FORMATS: FormatParser = FormatParser(&[
    ("name", "KIND/NAME"),
    ("json", "A line for each object, or one that tells of the failure"),
    ("yaml", "The same as documents"),
    ("jsonpath=", "A template, such as jsonpath='{.status.podIP}'"),
]);

/// Wait until resources are ready or meet a condition, through disconnects
#[derive(clap::Args, Debug)]
#[command(after_help = AFTER_HELP)]
pub struct WaitArgs {
    #[command(flatten)]
    pub targets: TargetArgs,

    /// Wait for the objects of this YAML or JSON file or directory; - for stdin. May be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["words", "selector", "field_selector"])]
    pub files: Vec<PathBuf>,

    /// Read the subdirectories too
    #[arg(short = 'R', long, requires = "files")]
    pub recursive: bool,

    /// Leave these objects of the files out, such as Ingress or Job/seed. May be repeated
    #[arg(long, value_name = "KIND[/NAME]", value_delimiter = ',', requires = "files")]
    pub skip: Vec<String>,

    /// For ready: judge the live objects even where they differ from the files
    #[arg(long, requires = "files")]
    pub any_revision: bool,

    /// For ready: your own rules for kinds, in the form of Flux's healthCheckExprs. May be repeated
    #[arg(long, value_name = "FILE", value_parser = |path: &str| Rules::read(path))]
    pub rules: Vec<Rules>,

    /// What every object must meet. If repeated, all must hold at once [default with -f: ready]
    #[arg(long = "for", value_name = "COND", required_unless_present = "files")]
    pub all_of: Vec<Condition>,

    /// Exit 3 as soon as this holds for any object. May be repeated
    #[arg(long, value_name = "COND")]
    pub fail_on: Vec<Condition>,

    /// For ready: exit 3 once an image pull, a crash loop, the lack of a node, a quota, a bad
    /// status or a missing object has held an object up for this long; 0 for never [default: 1m]
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub stuck_after: Option<Duration>,

    /// Print the logs of the pods meanwhile. With -o they go to stderr
    #[arg(long)]
    pub logs: bool,

    /// Exit 4 after this long; 0 checks once [default: none]
    #[arg(long, value_name = "D", value_parser = time_limit, allow_hyphen_values = true)]
    pub timeout: Option<Duration>,

    /// This many objects must meet --for, whatever the others do
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub min: Option<u32>,

    /// One object that meets --for is enough
    #[arg(long, conflicts_with = "min")]
    pub any: bool,

    /// Count a status even if its observedGeneration is behind the object's generation
    #[arg(long)]
    pub ignore_generation: bool,

    /// Print the objects that met it in this form, instead of "NAME condition met"
    #[arg(short, long, value_name = "FORMAT", value_parser = FORMATS)]
    pub output: Option<Format>,

    /// How old the view may be before it is stale (5s or more). A lower limit costs more requests
    /// [default: 90s; 30s on HTTP/1.1]
    #[arg(long, value_name = "D", value_parser = crate::watch::staleness)]
    pub max_staleness: Option<Duration>,

    /// Exit 1 once the view has been stale for this long, which starts after --max-staleness
    #[arg(long, value_name = "D", value_parser = duration::positive)]
    pub give_up_after: Option<Duration>,

    /// For kubectl's sake: without a name or a selector, every object is meant anyway
    #[arg(long, hide = true)]
    pub all: bool,
}

/// Unlike `watch`, it can do without a resource.
pub fn adjust(command: clap::Command) -> clap::Command {
    command.mut_arg("words", |words| words.required(false).required_unless_present("files"))
}

impl WaitArgs {
    pub fn wait_for_queries(&self, queries: Vec<Query<Untyped>>) -> Option<Wait<Untyped>> {
        let configure = |mut query: Query<Untyped>| {
            if let Some(limit) = self.max_staleness {
                query = query.max_staleness(limit);
            }
            if let Some(limit) = self.give_up_after {
                query = query.give_up_after(limit);
            }
            query
        };
        let mut queries = queries.into_iter().map(configure);
        let wait = queries.next()?.wait_until(self.first_condition());
        Some(self.with_goal(queries.fold(wait, |wait, query| wait.along_with(&query))))
    }

    pub fn wait_for_files(&self, client: &Client, files: &[Manifest]) -> Wait<Untyped, WaitFiles> {
        let mut wait = client.wait_for(files).until(self.first_condition());
        wait = self.skip.iter().fold(wait, |wait, objects| wait.skip(objects));
        if let Some(limit) = self.max_staleness {
            wait = wait.max_staleness(limit);
        }
        if let Some(limit) = self.give_up_after {
            wait = wait.give_up_after(limit);
        }
        self.with_goal(if self.any_revision { wait.any_revision() } else { wait })
    }

    fn first_condition(&self) -> Condition {
        self.all_of.first().cloned().unwrap_or_else(ready)
    }

    fn with_goal<Source>(&self, mut wait: Wait<Untyped, Source>) -> Wait<Untyped, Source> {
        wait = self.all_of.iter().skip(1).cloned().fold(wait, Wait::and);
        wait = self.rules.iter().cloned().fold(wait, Wait::rules);
        wait = self.fail_on.iter().cloned().fold(wait, Wait::fail_on);
        if let Some(limit) = self.timeout {
            wait = wait.timeout(limit);
        }
        if let Some(limit) = self.stuck_after {
            wait = wait.stuck_after(limit);
        }
        if let Some(least) = self.min {
            wait = wait.at_least(least as usize);
        }
        if self.any {
            wait = wait.any();
        }
        if self.ignore_generation { wait.ignore_generation() } else { wait }
    }

    pub fn is_single_check(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    pub fn is_for(&self, condition: &str) -> bool {
        self.all_of.iter().any(|it| it.to_string() == condition)
            || self.all_of.is_empty() && condition == "ready"
    }
}

/// To kubectl a negative timeout means a week.
fn time_limit(text: &str) -> Result<Duration, String> {
    let is_negative = text.strip_prefix('-').is_some_and(|it| duration::parse(it).is_ok());
    duration::parse(if is_negative { "7d" } else { text })
}
