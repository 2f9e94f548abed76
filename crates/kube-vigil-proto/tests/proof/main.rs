//! The state machine against a model server, and the parsers against serde_json.

mod parsing;
mod random;
mod scenarios;
mod sim;
