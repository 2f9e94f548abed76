//! Flags that are true or false, which kubectl also takes with a value: `-A`, `-A=true`, `-A=0`.

use clap::{Arg, ArgAction};

/// Makes a switch take such a value. Its field stays a plain `bool`.
pub fn with_optional_value(switch: Arg) -> Arg {
    if !matches!(switch.get_action(), ArgAction::SetTrue) {
        return switch;
    }
    switch
        .action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_value("false")
        .default_missing_value("true")
        .hide_default_value(true)
        .value_name("BOOL")
        .value_parser(parse)
}

/// The spellings of Go.
fn parse(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("write true or false"),
    }
}
