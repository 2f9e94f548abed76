//! Why a text is refused, and where.

use std::fmt;

use libyaml_safer::Mark;

/// Lines and columns count from 1.
#[derive(Debug)]
pub(crate) struct Fault {
    pub(crate) line: usize,
    pub(crate) column: usize,
    pub(crate) cause: Problem,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Problem {
    /// In the parser's words, which are constants.
    Syntax(&'static str),
    Character,
    TwoValues {
        key: String,
    },
    Key,
    Merge,
    UnknownTag,
    WrongTag,
    UnknownAnchor,
    NotFinite,
    TooDeep,
    TooManyCopies {
        limit: usize,
    },
}

impl Problem {
    pub(super) fn at(self, mark: Mark) -> Fault {
        Fault { line: mark.line as usize + 1, column: mark.column as usize + 1, cause: self }
    }

    pub(super) fn after(self, text: &str) -> Fault {
        let last_line = text.rsplit('\n').next().unwrap_or_default();
        let (line, column) = (text.matches('\n').count() + 1, last_line.chars().count() + 1);
        Fault { line, column, cause: self }
    }
}

impl From<libyaml_safer::Error> for Fault {
    fn from(error: libyaml_safer::Error) -> Self {
        let (start, end) = (error.context_mark(), error.problem_mark());
        // What is left open is noticed only later, so its start is the place to look at.
        let (cause, mark) = match (error.context(), error.problem()) {
            (Some("while scanning a tag" | "while parsing a tag"), _) => {
                (Problem::UnknownTag, start)
            }
            (Some("while scanning an alias"), _) => (Problem::UnknownAnchor, start),
            (Some("while scanning a quoted scalar"), _) => {
                (Problem::Syntax("a quote is not closed"), start)
            }
            (Some("while scanning a simple key"), problem) => (Problem::Syntax(problem), start),
            (_, problem) => (Problem::Syntax(problem), end),
        };
        cause.at(mark.unwrap_or_default())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Syntax(problem) => write!(f, "invalid YAML: {problem}"),
            Self::Character => f.write_str(
                "YAML allows no control character or noncharacter; write it as an escape in double quotes",
            ),
            Self::TwoValues { key } if key == "true" || key == "false" => write!(
                f,
                "the key {key:?} comes twice with different values; keys such as y, n, on and off are booleans unless they have quotes"
            ),
            Self::TwoValues { key } => write!(
                f,
                "the key {:?} comes twice with different values; remove one, or put `---` between two objects",
                String::from_iter(key.chars().take(63))
            ),
            Self::Key => f.write_str("a key cannot be null, a list or a map; put it in quotes"),
            Self::Merge => f.write_str("`<<` takes a map or a list of maps"),
            Self::UnknownTag => f.write_str("a value that starts with \"!\" needs quotes"),
            Self::WrongTag => f.write_str("the value is not of the type that its tag names"),
            Self::UnknownAnchor => {
                f.write_str("a value that starts with \"*\" needs quotes, or an anchor")
            }
            Self::NotFinite => f.write_str("JSON has no such number; put it in quotes"),
            Self::TooDeep => {
                write!(f, "it has too many levels: the limit is {}", super::tree::DEPTH_LIMIT)
            }
            Self::TooManyCopies { limit } => write!(
                f,
                "it has too many aliases: their copies pass the limit of {} KiB for a file of this size",
                limit >> 10
            ),
        }
    }
}
