//! Runs one call of the user's code, which may hang or panic.

use std::{any::Any, fmt, panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;

/// How a call ended without a result.
#[derive(Debug)]
pub(crate) enum Aborted {
    TimedOut(Duration),
    Panicked(Option<String>),
}

pub(crate) async fn attempt<F: Future>(
    limit: Option<Duration>,
    call: impl FnOnce() -> F,
) -> Result<F::Output, Aborted> {
    // The closure is called in here, because it can panic before it has given a future.
    let limited = async {
        let Some(limit) = limit else { return Ok(call().await) };
        tokio::time::timeout(limit, call()).await.map_err(|_| Aborted::TimedOut(limit))
    };
    let outcome = AssertUnwindSafe(limited).catch_unwind().await;
    outcome.unwrap_or_else(|panic| Err(Aborted::panicked(&*panic)))
}

impl Aborted {
    pub(crate) fn panicked(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<&str>().map(|text| (*text).to_owned());
        Self::Panicked(text.or_else(|| panic.downcast_ref().cloned()))
    }
}

impl fmt::Display for Aborted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut(limit) => write!(f, "timed out after {limit:?}"),
            Self::Panicked(Some(text)) => write!(f, "panicked: {text}"),
            Self::Panicked(None) => f.write_str("panicked"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{Ready, pending};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_hang_and_an_early_panic_are_mishaps() {
        let hung = attempt(Some(Duration::from_secs(300)), pending::<()>).await;
        assert_eq!(hung.unwrap_err().to_string(), "timed out after 300s");
        let panicked = attempt(None, || -> Ready<()> { panic!("at {}", "once".len()) }).await;
        assert_eq!(panicked.unwrap_err().to_string(), "panicked: at 4");
    }
}
