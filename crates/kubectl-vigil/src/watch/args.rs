//! The flags of `watch`.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::builder::NonEmptyStringValueParser;
use kube_vigil::{MIN_STALENESS, Query};

use crate::{
    admin::AdminArgs,
    args::{KindsLookup, TargetArgs, Untyped, duration},
    output::{Format, FormatParser},
};

const EXAMPLES: &str = "\
Examples:
  # Follow pods and deployments in every namespace
  kubectl vigil watch pods,deployments -A

  # See which fields of one object change
  kubectl vigil watch deployment/web -o diff

  # Feed a script, and exit 1 after five minutes without a current view
  kubectl vigil watch pods -l app=web -o json --status-events --give-up-after 5m

  # Run a program for each change, and catch up after a restart
  kubectl vigil watch configmaps --state configmaps.state -- ./reload.sh

  # Reload once for each burst of changes to the data, in one of several replicas
  kubectl vigil watch configmaps --when-changed \"{['data','binaryData']}\" \\
    --debounce 2s --batch --leader-elect reloader -- ./reload.sh";

const FORMATS: FormatParser = FormatParser(&[
    ("table", "A row per event, for people"),
    ("wide", "The same, with the columns of `kubectl get -o wide`"),
    ("json", "A line per event, as the API writes it"),
    ("yaml", "A document per event"),
    ("name", "KIND/NAME per event"),
    ("diff", "The table, with the fields that changed and who changed them"),
    ("jsonpath=", "A template, such as jsonpath='{.metadata.name} {.status.phase}'"),
    ("custom-columns=", "Such as custom-columns=NAME:.metadata.name,NODE:.spec.nodeName"),
]);

/// Print every change to resources, through disconnects
#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct WatchArgs {
    #[command(flatten)]
    pub targets: TargetArgs,

    /// The namespaces whose labels match, as they come and go
    #[arg(long, value_name = "SELECTOR", conflicts_with = "all_namespaces")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub namespace_selector: Option<String>,

    /// How to print events
    #[arg(short, long, value_name = "FORMAT", default_value = "table", conflicts_with = "handler")]
    #[arg(value_parser = FORMATS)]
    output: Format,

    /// Add a column for each of these labels
    #[arg(
        short = 'L',
        long,
        value_name = "KEY",
        value_delimiter = ',',
        conflicts_with = "handler"
    )]
    pub label_columns: Vec<String>,

    /// Add a column with all labels
    #[arg(long, conflicts_with = "handler")]
    pub show_labels: bool,

    /// Print no header
    #[arg(long)]
    pub no_headers: bool,

    /// Give jsonpath the event with its type and object, and custom-columns an EVENT column
    #[arg(long)]
    pub output_watch_events: bool,

    /// Stop after this long. Exit 0 if every change until then is printed or handled, and otherwise 4
    #[arg(long, value_name = "D", value_parser = duration::positive)]
    pub timeout: Option<Duration>,

    /// For kubectl's sake
    #[arg(short, long, hide = true)]
    watch: bool,

    /// Leave out the objects that exist at the start
    #[arg(long)]
    pub watch_only: bool,

    /// Fetch only each object's metadata
    #[arg(long)]
    pub metadata_only: bool,

    /// Print only what changed after this version
    #[arg(long, value_name = "V", value_parser = NonEmptyStringValueParser::new())]
    #[arg(conflicts_with_all = ["state", "watch_only", "leader_elect"])]
    resource_version: Option<String>,

    /// If that version has expired, start from the current state instead of failing
    #[arg(long, requires = "resource_version")]
    relist_if_expired: bool,

    /// Skip a modification that leaves this JSONPath as it was. Repeat it for several
    #[arg(long, value_name = "JSONPATH", value_parser = NonEmptyStringValueParser::new())]
    pub when_changed: Vec<String>,

    /// Wait until an object has been quiet for this long, and then deliver its latest state
    #[arg(long, value_name = "D", value_parser = duration::parse)]
    pub debounce: Option<Duration>,

    /// Also print SYNCED, STALE and LIVE events
    #[arg(long)]
    pub status_events: bool,

    /// How old the view may be before it is stale (5s or more). A lower limit costs more requests
    /// [default: 90s; 30s on HTTP/1.1]
    #[arg(long, value_name = "D", value_parser = staleness, help_heading = "Recovery")]
    max_staleness: Option<Duration>,

    /// Compare the view with the server this often; 0 for never [default: 10m]
    #[arg(long, value_name = "D", value_parser = duration::parse, help_heading = "Recovery")]
    audit_interval: Option<Duration>,

    /// Exit 1 after this many retries in a row have failed
    #[arg(long, value_name = "N", help_heading = "Recovery")]
    retry_max: Option<u32>,

    /// Wait at least this long before each retry
    #[arg(long, value_name = "D", value_parser = duration::positive, help_heading = "Recovery")]
    retry_delay: Option<Duration>,

    /// Exit 1 once the view has been stale for this long, which starts after --max-staleness
    #[arg(long, value_name = "D", value_parser = duration::positive, help_heading = "Recovery")]
    give_up_after: Option<Duration>,

    #[command(flatten)]
    pub admin: AdminArgs,

    /// Keep progress in this file, and after a restart deliver only what was missed
    #[arg(long, value_name = "FILE", help_heading = "Handlers")]
    pub state: Option<PathBuf>,

    /// Run this many handlers at once, each for another object
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Handlers")]
    #[arg(requires = "handler", value_parser = clap::value_parser!(u16).range(1..))]
    pub concurrency: u16,

    /// Run the handler once for all waiting events, which are on stdin, one on each line
    #[arg(long, requires = "handler", conflicts_with = "concurrency", help_heading = "Handlers")]
    pub batch: bool,

    /// Handle events only while this replica holds this Lease, given as NAME or NAMESPACE/NAME
    #[arg(long, value_name = "LEASE", help_heading = "Handlers")]
    pub leader_elect: Option<String>,

    /// Kill a handler after this long, and run it again later
    #[arg(long, value_name = "D", default_value = "5m", help_heading = "Handlers")]
    #[arg(requires = "handler", value_parser = duration::positive)]
    pub handler_timeout: Duration,

    /// A program to run for each event, with the event on stdin and VIGIL_TYPE, VIGIL_NAMESPACE and
    /// VIGIL_NAME set. It runs again until it exits 0
    #[arg(last = true, value_name = "HANDLER", help_heading = "Handlers")]
    pub handler: Vec<OsString>,
}

impl WatchArgs {
    /// Beside a handler's own output, status events are JSON, as its input is.
    pub fn format(&self) -> Format {
        if self.handler.is_empty() { self.output.clone() } else { Format::Json }
    }

    pub fn configure_lookup(&self, mut lookup: KindsLookup) -> KindsLookup {
        if let Some(retries) = self.retry_max {
            lookup = lookup.retry_limit(retries);
        }
        if let Some(delay) = self.retry_delay {
            lookup = lookup.retry_delay(delay);
        }
        if let Some(limit) = self.give_up_after {
            lookup = lookup.give_up_after(limit);
        }
        lookup
    }

    pub fn configure(&self, mut query: Query<Untyped>) -> Query<Untyped> {
        if self.metadata_only {
            query = query.metadata_only();
        }
        if matches!(self.format(), Format::Wide) {
            query = query.with_table_rows();
        }
        if self.relist_if_expired {
            query = query.relist_if_expired();
        }
        query = match self.audit_interval {
            Some(Duration::ZERO) => query.without_audit(),
            Some(interval) => query.audit_interval(interval),
            None => query,
        };
        if let Some(version) = &self.resource_version {
            query = query.from_version(version);
        }
        if let Some(retries) = self.retry_max {
            query = query.retry_limit(retries);
        }
        if let Some(delay) = self.retry_delay {
            query = query.retry_delay(delay);
        }
        if let Some(limit) = self.max_staleness {
            query = query.max_staleness(limit);
        }
        if let Some(limit) = self.give_up_after {
            query = query.give_up_after(limit);
        }
        query
    }
}

pub fn staleness(text: &str) -> Result<Duration, String> {
    let enough = |limit: &Duration| *limit >= MIN_STALENESS;
    Some(duration::parse(text)?).filter(enough).ok_or_else(|| "must be 5s or more".into())
}
