//! The pods as the real server listed them in both formats, cut up to make new ones from.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use testkit::protobuf::{self, field, fields};

pub struct Recording {
    json: Vec<Json>,
    protobuf: Vec<Protobuf>,
}

/// A pod less its version.
struct Json {
    through_name: String,
    until_version: String,
    rest: String,
}

struct Protobuf {
    name: Vec<u8>,
    until_version: Vec<u8>,
    rest_of_metadata: Vec<u8>,
    rest: Vec<u8>,
}

const NAME: u64 = 1;
const VERSION: u64 = 6;

impl Recording {
    pub fn of(json_list: &[u8], protobuf_list: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            items: Vec<&'a RawValue>,
        }
        let items = serde_json::from_slice::<List<'_>>(json_list)?.items;
        let json: Option<Vec<_>> = items.iter().map(|item| Json::cut(item.get())).collect();
        let json = json.context("a listed pod lacks its name or version")?;
        let protobuf =
            Vec::from_iter(protobuf::items(protobuf_list).into_iter().map(Protobuf::cut));
        ensure!(json.len() == protobuf.len(), "the two lists differ");
        Ok(Self { json, protobuf })
    }

    pub fn len(&self) -> usize {
        self.json.len()
    }

    /// As JSON.
    pub fn mean_size(&self) -> f64 {
        (0..self.len()).map(|pod| self.json(pod, pod, 1).len()).sum::<usize>() as f64
            / self.len() as f64
    }

    /// One pod's identity with the contents of another. Numbers past the end give renamed copies.
    pub fn json(&self, pod: usize, contents: usize, version: usize) -> String {
        let Json { through_name, until_version, .. } = &self.json[pod % self.len()];
        let (copy, rest) = (pod / self.len(), &self.json[contents % self.len()].rest);
        [through_name, &format!("-{copy}{until_version}{version}"), rest]
            .map(|part| &**part)
            .concat()
    }

    /// The same in protobuf.
    pub fn protobuf(&self, pod: usize, contents: usize, version: usize) -> Vec<u8> {
        let Protobuf { name, until_version, .. } = &self.protobuf[pod % self.len()];
        let Protobuf { rest_of_metadata, rest, .. } = &self.protobuf[contents % self.len()];
        let name = field(NAME, [name, format!("-{}", pod / self.len()).as_bytes()].concat());
        let metadata =
            [&name[..], until_version, &field(VERSION, version.to_string()), rest_of_metadata];
        [&field(1, metadata.concat())[..], rest].concat()
    }
}

impl Json {
    fn cut(json: &str) -> Option<Self> {
        let value_of = |key: &str| {
            let start = json.find(key)? + key.len();
            Some(start..start + json[start..].find('"')?)
        };
        let (name, version) = (value_of(r#""name":""#)?, value_of(r#""resourceVersion":""#)?);
        Some(Self {
            through_name: json[..name.end].into(),
            until_version: json.get(name.end..version.start)?.into(),
            rest: json[version.end..].into(),
        })
    }
}

impl Protobuf {
    fn cut(pod: &[u8]) -> Self {
        let first = &fields(pod)[0];
        let metadata = fields(first.payload);
        let those = |numbers: std::ops::Range<u64>| {
            let wanted = metadata.iter().filter(|it| numbers.contains(&it.number));
            Vec::from_iter(wanted.map(|it| it.whole)).concat()
        };
        Self {
            name: metadata[0].payload.into(),
            until_version: those(NAME + 1..VERSION),
            rest_of_metadata: those(VERSION + 1..u64::MAX),
            rest: pod[first.whole.len()..].into(),
        }
    }
}
