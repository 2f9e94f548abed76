//! One expression in CEL, with the libraries that Flux has, and limits on its cost.

use std::{
    sync::{Arc, LazyLock, OnceLock},
    time::{Duration, Instant},
};

use cel::{Context, Env, ExecutionError, Program, RuntimeOptions, extensions};
use cpu_time::ThreadTime;
use serde::Deserialize;
use serde_json::Value;

const MOST_BYTES: usize = 4096;
const MOST_ITERATIONS: u64 = 100_000;
/// A few iterations can cost much, if each doubles a text. It is CPU time, so that a busy machine or
/// a throttled container changes no verdict.
const MOST_TIME: Duration = Duration::from_millis(500);
/// The parser and the evaluation recurse for each operator of an expression.
const STACK: usize = 64 << 20;

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    for library in [
        extensions::strings,
        extensions::sets,
        extensions::encoders,
        extensions::two_var_comprehensions,
    ] {
        library(&mut environment).expect("these libraries go together");
    }
    let options = RuntimeOptions::default().with_max_iterations(MOST_ITERATIONS);
    environment.set_options(options.with_interrupt_check_frequency(1));
    environment.into()
});

#[derive(Debug, Deserialize)]
#[serde(transparent)]
pub(super) struct Expression {
    /// YAML reads a bare `true` as no text.
    source: Value,
    #[serde(skip)]
    program: OnceLock<Result<Program, String>>,
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Expression {
    pub(super) fn is_empty(&self) -> bool {
        self.source == ""
    }

    pub(super) fn check(&self) -> Result<(), String> {
        stacker::maybe_grow(STACK, STACK, || self.program().map(drop))
    }

    fn program(&self) -> Result<&Program, String> {
        self.program.get_or_init(|| compile(&self.source)).as_ref().map_err(String::clone)
    }

    fn holds(&self, context: &Context) -> Result<bool, String> {
        // The crate's other messages quote values, which may be a Secret's.
        match self.program()?.execute(context) {
            Ok(cel::Value::Bool(holds)) => Ok(holds),
            Ok(_) => Err("gives neither true nor false".into()),
            Err(ExecutionError::NoSuchKey(name) | ExecutionError::UndeclaredReference(name)) => {
                let is_written = self.source.as_str().is_some_and(|it| it.contains(&**name));
                Err(format!("finds no {:.100}", if is_written { &name } else { "such key" }))
            }
            Err(ExecutionError::Interrupted | ExecutionError::IterationBudgetExceeded { .. }) => {
                Err(format!("takes over {MOST_ITERATIONS} iterations or {MOST_TIME:?}"))
            }
            Err(ExecutionError::NoSuchOverload(error)) => Err(error.to_string()),
            Err(_) => Err("meets a value that it cannot use".into()),
        }
    }
}

fn compile(source: &Value) -> Result<Program, String> {
    let source = match source {
        Value::Bool(_) => &source.to_string(),
        Value::String(text) if text.len() <= MOST_BYTES => text,
        _ => return Err(format!("it must be an expression of up to {MOST_BYTES} bytes")),
    };
    let program = ENVIRONMENT.compile(source).map_err(|errors| match errors.errors.first() {
        Some(error) => format!("line {}, column {}: {:.200}", error.pos.0, error.pos.1, error.msg),
        None => "it is no CEL".into(),
    })?;
    // Operators and what macros expand to are calls too, with signs in their names.
    let is_unknown = |name: &&str| {
        let names =
            ["", "base64.", "optional.", "sets.", "strings."].map(|it| format!("{it}{name}"));
        name.starts_with(char::is_alphabetic)
            && names.iter().all(|it| ENVIRONMENT.function(it).is_none())
    };
    if let Some(name) = program.references().functions().into_iter().find(is_unknown) {
        return Err(format!("there is no function {name}"));
    }
    Ok(program)
}

/// The name of the first test that holds. Each field of the object is a variable.
pub(super) fn first_true<'a>(
    tests: &[(&'a str, &Expression)],
    object: &Value,
) -> Result<Option<&'a str>, String> {
    stacker::maybe_grow(STACK, STACK, || {
        tests.iter().try_for_each(|(_, test)| test.program().map(drop))?;
        let (started, cpu_time) = (Instant::now(), || ThreadTime::now().as_duration());
        let cpu_limit = cpu_time() + MOST_TIME;
        // The wall clock is the cheaper to read.
        let deadline = move || started.elapsed() > MOST_TIME && cpu_time() > cpu_limit;
        let mut context = Context::with_env(ENVIRONMENT.clone());
        context.set_interrupt(&deadline);
        for (name, value) in object.as_object().into_iter().flatten() {
            context.add_variable_from_value(name, converted(value));
        }
        for (name, test) in tests {
            if test.holds(&context).map_err(|why| format!("{name} {why}"))? {
                return Ok(Some(*name));
            }
        }
        Ok(None)
    })
}

/// Whole numbers are signed, as they are to Kubernetes, so that `replicas - 1` works.
fn converted(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(holds) => (*holds).into(),
        Value::Number(number) => number.as_i64().map_or(number.as_f64().into(), Into::into),
        Value::String(text) => text.as_str().into(),
        Value::Array(list) => Vec::from_iter(list.iter().map(converted)).into(),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| (name.clone(), converted(value)));
            std::collections::HashMap::<_, _>::from_iter(fields).into()
        }
    }
}
