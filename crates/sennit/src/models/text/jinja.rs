//! Jinja as transformers sets it up, and as Python makes it behave.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::json;

/// A template comes from a stranger, so it may take only so many steps. A long conversation needs a thousandth.
const FUEL: u64 = 100_000_000;

pub(super) fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// `{% generation %}` marks the assistant's text for training. In the text itself it is only a scope.
fn without_generation_tags(source: &str) -> String {
    let renamed = source.split_inclusive("{%").map(|part| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => part.replacen("generation", "with", 1),
            _ => part.into(),
        }
    });
    renamed.collect()
}

/// Python's `str`, or its `repr` inside a list or a dict. minijinja's own differ from them in a float's exponent.
fn shown(value: &Value, depth: usize) -> Result<String, Error> {
    let own = if depth == 0 { value.to_string() } else { format!("{value:?}") };
    let items = |show: &dyn Fn(&Value) -> Result<String, Error>| -> Result<String, Error> {
        Ok(value.try_iter()?.map(|item| show(&item)).collect::<Result<Vec<_>, _>>()?.join(", "))
    };
    Ok(match value.kind() {
        _ if depth > json::MAX_DEPTH => own,
        ValueKind::Number if !value.is_integer() => json::float(value.clone().try_into()?),
        ValueKind::Seq if own.starts_with('[') => format!("[{}]", items(&|item| shown(item, depth + 1))?),
        ValueKind::Map if own.starts_with('{') => {
            format!("{{{}}}", items(&|key| Ok(format!("{key:?}: {}", shown(&value.get_item(key)?, depth + 1)?)))?)
        }
        _ => own,
    })
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    chrono::Local::now().format(format).write_to(&mut text).map_err(|_| invalid("strftime_now has a bad format"))?;
    Ok(text)
}

pub(super) fn render(source: &str, variables: &impl serde::Serialize) -> Result<String, Error> {
    let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&shown(value, 0)?)?));
    jinja.add_filter("string", |value: &Value| shown(value, 0));
    let has_items = |value: &Value| !value.is_none() && value.try_iter().is_ok();
    jinja.add_test("iterable", has_items);
    jinja.add_test("sequence", has_items);
    jinja.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    jinja.add_filter("tojson", json::tojson);
    jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    jinja.add_function("strftime_now", strftime_now);
    jinja.render_str(&source, Serde(variables))
}
