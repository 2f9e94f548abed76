//! Compresses objects against a dictionary of others like them.
//!
//! Objects of one kind share most of their text, so a few recent ones make a good dictionary and
//! cost nothing to train. When objects stop fitting it, it is replaced.

use std::{borrow::Cow, cell::RefCell, collections::VecDeque, sync::Arc};

use zstd::zstd_safe::{CCtx, CDict, DCtx};

const LEVEL: i32 = 1;
const DICTIONARY_BYTES: usize = 64 * 1024;
const SAMPLE_BYTES: usize = 16 * 1024;
/// Until this much has come in, the compressor's own tables would outweigh what it saves.
const WORTH_STARTING: usize = 256 * 1024;
/// Objects between two looks at how well the dictionary fits.
const WINDOW: usize = 256;
/// The most windows that one dictionary serves, since one made amid a change may never fit well.
const LONGEST_TERM: usize = 64;
const OBJECTS_PER_DICTIONARY: usize = 1000;

pub(crate) type Dictionary = Arc<[u8]>;

thread_local! {
    static EXPANDER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

pub(super) struct Compressed {
    bytes: Box<[u8]>,
    expanded_len: usize,
    /// Without one, the bytes are the object itself.
    dictionary: Option<Dictionary>,
}

impl Compressed {
    fn plain(plain: &[u8]) -> Self {
        Self { bytes: plain.into(), expanded_len: plain.len(), dictionary: None }
    }

    pub(super) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn is_plain(&self) -> bool {
        self.dictionary.is_none()
    }

    pub(super) fn uses(&self, dictionary: &Dictionary) -> bool {
        self.dictionary.as_ref().is_some_and(|own| Arc::ptr_eq(own, dictionary))
    }

    #[cfg(test)]
    pub(super) fn dictionary(&self) -> Option<&Dictionary> {
        self.dictionary.as_ref()
    }

    pub(super) fn expand(&self) -> Cow<'_, [u8]> {
        let Some(dictionary) = &self.dictionary else { return Cow::Borrowed(&self.bytes) };
        let mut plain = Vec::with_capacity(self.expanded_len);
        let mut expand = |context: &mut DCtx<'_>| {
            context.decompress_using_dict(&mut plain, &self.bytes, dictionary)
        };
        // The thread's context is gone while its other thread-locals are being dropped.
        let result = EXPANDER.try_with(|context| expand(&mut context.borrow_mut()));
        // These bytes never left our memory, and the dictionary is the one that compressed them.
        result.unwrap_or_else(|_| expand(&mut DCtx::create())).expect("the bytes are intact");
        Cow::Owned(plain)
    }
}

#[derive(Default)]
pub(super) struct Compressor {
    codec: Option<Codec>,
    earlier: Vec<Dictionary>,
    /// The starts of recent objects that the dictionary knew least about.
    samples: VecDeque<Box<[u8]>>,
    window: Tally,
    /// The first window after the dictionary was made.
    at_its_best: Option<Tally>,
    /// The windows that the dictionary is to serve, and those that it has.
    term: usize,
    served: usize,
}

struct Codec {
    context: CCtx<'static>,
    prepared: CDict<'static>,
    dictionary: Dictionary,
    output: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    objects: usize,
    plain: usize,
    compressed: usize,
}

impl Tally {
    fn ratio(self) -> f64 {
        self.compressed as f64 / self.plain.max(1) as f64
    }
}

impl Compressor {
    pub(super) fn compress(&mut self, plain: &[u8]) -> Compressed {
        let result = self
            .codec
            .as_mut()
            .map_or_else(|| Compressed::plain(plain), |codec| codec.compress(plain));
        let this = Tally { objects: 1, plain: plain.len(), compressed: result.size() };
        let usual = self.at_its_best.unwrap_or(self.window).ratio();
        let is_due = self.window.objects.is_multiple_of(8);
        if self.codec.is_none() || (is_due && this.ratio() >= 0.9 * usual) {
            self.keep_sample(plain);
        }
        self.window.objects += this.objects;
        self.window.plain += this.plain;
        self.window.compressed += this.compressed;
        let is_full = match self.codec {
            None => self.window.plain >= WORTH_STARTING,
            Some(_) => self.window.objects == WINDOW,
        };
        if is_full {
            self.review();
        }
        result
    }

    /// A few old objects can each keep a dictionary alive. If there are too many of those for a
    /// cache of this size, this gives up the least used.
    pub(super) fn retire_dictionary(&mut self, objects: usize) -> Option<Dictionary> {
        self.earlier.retain(|dictionary| Arc::strong_count(dictionary) > 1);
        if self.earlier.len() <= 4 + objects / OBJECTS_PER_DICTIONARY {
            return None;
        }
        let least_used =
            (0..self.earlier.len()).min_by_key(|at| Arc::strong_count(&self.earlier[*at]))?;
        Some(self.earlier.swap_remove(least_used))
    }

    fn keep_sample(&mut self, plain: &[u8]) {
        self.samples.push_back(plain[..plain.len().min(SAMPLE_BYTES)].into());
        let mut bytes: usize = self.samples.iter().map(|sample| sample.len()).sum();
        while bytes > DICTIONARY_BYTES || self.samples.len() > 64 {
            bytes -= self.samples.pop_front().map_or(bytes, |sample| sample.len());
        }
    }

    /// A dictionary made at the start, or just as the objects changed, knows little. So its term
    /// is short, and those after it serve longer and longer.
    fn review(&mut self) {
        let window = std::mem::take(&mut self.window);
        let has_drifted = window.ratio() > self.at_its_best.get_or_insert(window).ratio() * 1.3;
        self.served += 1;
        if !has_drifted && self.served < self.term {
            return;
        }
        self.term = if has_drifted { 2 } else { (4 * self.term).clamp(2, LONGEST_TERM) };
        (self.served, self.at_its_best) = (0, None);
        // It starts with `{` or with a protobuf tag, so zstd never takes it for its own dictionary format.
        let dictionary: Dictionary = self.samples.make_contiguous().concat().into();
        let prepared = CDict::create(&dictionary, LEVEL);
        self.earlier.extend(self.codec.take().map(|codec| codec.dictionary));
        self.codec =
            Some(Codec { context: CCtx::create(), prepared, dictionary, output: Vec::new() });
    }
}

impl Codec {
    fn compress(&mut self, plain: &[u8]) -> Compressed {
        // The output is too small for what would save less than an eighth, which is kept plain.
        self.output.resize(plain.len() - plain.len() / 8, 0);
        let result =
            match self.context.compress_using_cdict(&mut self.output[..], plain, &self.prepared) {
                Ok(len) => Compressed {
                    bytes: self.output[..len].into(),
                    expanded_len: plain.len(),
                    dictionary: Some(self.dictionary.clone()),
                },
                Err(_) => Compressed::plain(plain),
            };
        if self.output.capacity() > 256 * 1024 {
            self.output = Vec::new();
        }
        result
    }
}
