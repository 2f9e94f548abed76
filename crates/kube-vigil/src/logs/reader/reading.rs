//! One answer of the server's, piece by piece.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::time::timeout;

use super::{Body, Host, LogOptions, Reader};
use crate::{
    Error, ErrorKind, Result,
    logs::{
        kubelet,
        piece::{Piece, Splitter},
        position::Position,
    },
};

/// An answer that is not followed has stalled if it is silent for this long.
const STALL: Duration = Duration::from_secs(20);

pub(super) struct Reading {
    body: Body,
    splitter: Splitter,
    has_ended: bool,
    /// After the last piece that it has given.
    pub(super) cursor: Position,
    pub(super) pieces: u64,
    /// What followed the last newline, once it has ended.
    pub(super) unfinished: Option<Piece>,
}

impl Reading {
    /// The next piece, if it has arrived.
    pub(super) fn at_hand(&mut self) -> Result<Option<Piece>> {
        loop {
            if let Some(piece) = self.splitter.next()? {
                self.cursor.advance(&piece);
                self.pieces += 1;
                return Ok(Some(piece));
            }
            if self.has_ended || self.arrival().now_or_never().transpose()?.is_none() {
                return Ok(None);
            }
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Waits for more bytes, or for the end. It is safe to cancel.
    pub(super) async fn arrival(&mut self) -> Result<()> {
        match self.body.next().await.transpose()? {
            Some(chunk) => self.splitter.push(&chunk),
            None => (self.unfinished, self.has_ended) = (self.splitter.rest()?, true),
        }
        Ok(())
    }

    /// For an answer that is not followed.
    pub(super) async fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            match self.at_hand()? {
                None if !self.has_ended => {
                    let stalled = |_| Error::new(ErrorKind::Timeout, "the log has stalled");
                    timeout(STALL, self.arrival()).await.map_err(stalled)??;
                }
                piece => return Ok(piece),
            }
        }
    }
}

impl<H: Host> Reader<H> {
    /// A request for the last records of the run, or for all.
    pub(super) fn request(&self, tail_lines: Option<u64>) -> LogOptions {
        LogOptions {
            previous: self.run.is_previous,
            timestamps: true,
            tail_lines,
            insecure_skip_tls_verify_backend: self.options.insecure_skip_tls_verify_backend,
            ..LogOptions::default()
        }
    }

    /// `is_whole` tells that it starts where the file does.
    pub(super) async fn open(&self, request: LogOptions, is_whole: bool) -> Result<Reading> {
        let is_aside = !request.timestamps;
        let body = if request.follow {
            let unanswered =
                |_| Error::new(ErrorKind::Timeout, "the request for the log was not answered");
            timeout(STALL, self.host.open(request, is_aside)).await.map_err(unanswered)??
        } else {
            self.host.open(request, is_aside).await?
        };
        let cursor = if is_whole { Position::default() } else { Position::anywhere() };
        Ok(Reading {
            body,
            splitter: Splitter::default(),
            has_ended: false,
            cursor,
            pieces: 0,
            unfinished: None,
        })
    }

    /// Opens the last records, or all, and gives the first piece too. It leaves out a first record
    /// that the kubelet cannot parse, as one that a truncation has filled with NULs.
    pub(super) async fn open_tail(
        &mut self,
        records: Option<u64>,
    ) -> Result<(Reading, Option<Piece>)> {
        let refusal = match self.try_tail(records, records.is_none()).await? {
            Ok(opened) => return Ok(opened),
            Err(refusal) => refusal,
        };
        // The tail doubles until it reaches that record, and then the two bounds close in on it.
        let (mut good, mut bad) = (0, records.unwrap_or(u64::MAX));
        while good + 1 < bad {
            let tried = (good * 2 + 1).min(good + (bad - good) / 2);
            match self.try_tail(Some(tried), false).await? {
                Ok(_) => good = tried,
                Err(_) => bad = tried,
            }
            if good > u32::MAX.into() {
                return Err(refusal);
            }
        }
        self.run.readable = Some(good);
        self.try_tail(Some(good), true).await?
    }

    async fn try_tail(
        &self,
        records: Option<u64>,
        is_whole: bool,
    ) -> Result<Result<(Reading, Option<Piece>)>> {
        let mut reading = self.open(self.request(records), is_whole).await?;
        match reading.next().await {
            Err(error) if kubelet::is_unparsable(&error) => Ok(Err(error)),
            first => Ok(Ok((reading, first?))),
        }
    }
}
