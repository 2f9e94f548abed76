//! Compresses cached objects against a dictionary of others like them.
//!
//! Objects of one kind share most of their text, so a few recent ones make a good dictionary and
//! cost nothing to train. When objects stop fitting it, it is replaced.

use std::{cell::RefCell, collections::VecDeque, sync::Arc};

use zstd::zstd_safe::{CCtx, CDict, DCtx};

use super::{Body, Incoming, Object, ObjectId, body::labels};

const LEVEL: i32 = 1;
const DICTIONARY_BYTES: usize = 64 * 1024;
const SAMPLE_BYTES: usize = 16 * 1024;
/// Until this much has come in, the compressor's own tables would outweigh what it saves.
const WORTH_STARTING: usize = 256 * 1024;
/// Objects between two looks at how well the dictionary fits.
const WINDOW: usize = 256;
const OBJECTS_PER_DICTIONARY: usize = 1000;

thread_local! {
    static UNPACKER: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

pub(super) struct Packed {
    bytes: Box<[u8]>,
    unpacked_len: usize,
    dictionary: Arc<[u8]>,
}

impl Packed {
    pub(super) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn unpack(&self) -> Vec<u8> {
        let mut json = Vec::with_capacity(self.unpacked_len);
        let mut unpack = |context: &mut DCtx<'_>| {
            context.decompress_using_dict(&mut json, &self.bytes, &self.dictionary)
        };
        // The thread's context is gone while its other thread-locals are being dropped.
        let result = UNPACKER.try_with(|context| unpack(&mut context.borrow_mut()));
        // These bytes never left our memory, and they are unpacked with the dictionary that packed them.
        result.unwrap_or_else(|_| unpack(&mut DCtx::create())).expect("packed bytes are intact");
        json
    }
}

/// Turns incoming objects into those that a cache keeps.
pub(crate) struct Packer {
    keep_decoded: bool,
    codec: Option<Codec>,
    earlier: Vec<Arc<[u8]>>,
    /// The starts of recent objects that the dictionary knew least about.
    samples: VecDeque<Box<[u8]>>,
    window: Tally,
    /// The first window after the dictionary was made.
    at_its_best: Option<Tally>,
    windows_seen: u64,
}

struct Codec {
    context: CCtx<'static>,
    prepared: CDict<'static>,
    dictionary: Arc<[u8]>,
    output: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    objects: usize,
    plain: usize,
    packed: usize,
}

impl Tally {
    fn ratio(self) -> f64 {
        self.packed as f64 / self.plain.max(1) as f64
    }
}

impl Packer {
    pub(crate) fn new(keep_decoded: bool) -> Self {
        let (earlier, samples, window) = Default::default();
        Self {
            keep_decoded,
            codec: None,
            earlier,
            samples,
            window,
            at_its_best: None,
            windows_seen: 0,
        }
    }

    pub(crate) fn pack<K>(&mut self, incoming: Incoming<'_>) -> Object<K> {
        let body = self.body(&incoming.json());
        Object::new(
            ObjectId(incoming.id.clone()),
            labels(incoming.scanned),
            body,
            self.keep_decoded,
        )
    }

    /// A few old objects can each keep a dictionary alive. If there are too many of those for a
    /// cache of this size, this gives up the least used: [`Self::repack`] its objects.
    pub(crate) fn retire_dictionary(&mut self, objects: usize) -> Option<Arc<[u8]>> {
        if self.earlier.len() <= 4 + objects / OBJECTS_PER_DICTIONARY {
            return None;
        }
        let least_used =
            (0..self.earlier.len()).min_by_key(|at| Arc::strong_count(&self.earlier[*at]))?;
        Some(self.earlier.swap_remove(least_used))
            .filter(|dictionary| Arc::strong_count(dictionary) > 1)
    }

    /// The same object under the current dictionary, if it uses `retired`.
    pub(crate) fn repack<K>(
        &mut self,
        object: &Object<K>,
        retired: &Arc<[u8]>,
    ) -> Option<Object<K>> {
        let (Body::Packed(packed), Some(codec)) = (&object.stored.body, &mut self.codec) else {
            return None;
        };
        let body =
            Arc::ptr_eq(&packed.dictionary, retired).then(|| codec.pack(&packed.unpack()))?;
        Some(Object::new(
            object.id().clone(),
            object.stored.labels.clone(),
            body,
            self.keep_decoded,
        ))
    }

    fn body(&mut self, json: &[u8]) -> Body {
        let body =
            self.codec.as_mut().map_or_else(|| Body::Plain(json.into()), |codec| codec.pack(json));
        let this = Tally { objects: 1, plain: json.len(), packed: body.size() };
        let usual = self.at_its_best.unwrap_or(self.window).ratio();
        let is_due = self.window.objects.is_multiple_of(8);
        if self.codec.is_none() || (is_due && this.ratio() >= usual) {
            self.keep_sample(json);
        }
        self.window.objects += this.objects;
        self.window.plain += this.plain;
        self.window.packed += this.packed;
        if if self.codec.is_none() {
            self.window.plain >= WORTH_STARTING
        } else {
            self.window.objects == WINDOW
        } {
            self.review();
        }
        body
    }

    fn keep_sample(&mut self, json: &[u8]) {
        self.samples.push_back(json[..json.len().min(SAMPLE_BYTES)].into());
        let mut bytes: usize = self.samples.iter().map(|sample| sample.len()).sum();
        while bytes > DICTIONARY_BYTES || self.samples.len() > 64 {
            bytes -= self.samples.pop_front().map_or(bytes, |sample| sample.len());
        }
    }

    fn review(&mut self) {
        let window = std::mem::take(&mut self.window);
        self.windows_seen += 1;
        let best = *self.at_its_best.get_or_insert(window);
        // The first dictionary knows only the head of a sorted list, so it is replaced early.
        if self.codec.is_none() || self.windows_seen == 2 || window.ratio() > best.ratio() * 1.3 {
            // It starts with `{`, so zstd never takes it for its own dictionary format.
            let dictionary: Arc<[u8]> = self.samples.iter().flatten().copied().collect();
            let prepared = CDict::create(&dictionary, LEVEL);
            self.earlier.extend(self.codec.take().map(|codec| codec.dictionary));
            self.earlier.retain(|dictionary| Arc::strong_count(dictionary) > 1);
            self.codec =
                Some(Codec { context: CCtx::create(), prepared, dictionary, output: Vec::new() });
            self.at_its_best = None;
        }
    }
}

impl Codec {
    fn pack(&mut self, json: &[u8]) -> Body {
        // The output is too small for what would save less than an eighth, which is kept plain.
        self.output.resize(json.len() - json.len() / 8, 0);
        let body =
            match self.context.compress_using_cdict(&mut self.output[..], json, &self.prepared) {
                Ok(len) => {
                    let (bytes, dictionary) = (self.output[..len].into(), self.dictionary.clone());
                    Body::Packed(Packed { bytes, unpacked_len: json.len(), dictionary })
                }
                Err(_) => Body::Plain(json.into()),
            };
        if self.output.capacity() > 256 * 1024 {
            self.output = Vec::new();
        }
        body
    }
}
