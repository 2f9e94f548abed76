//! The state machine against a model server, and the parsers against serde_json.

mod random;
mod sim;
