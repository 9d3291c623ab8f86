//! The `tojson` filter of chat templates, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::jinja::invalid;

pub(super) const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 64;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
}

pub(super) fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let flag = |given: Option<Value>| given.is_some_and(|value| value.is_true());
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none()).map(|indent| {
        let spaces = indent.as_usize().filter(|&count| count <= MAX_INDENT).map(|count| " ".repeat(count));
        spaces.or(indent.as_str().map(String::from)).ok_or_else(|| invalid("indent must be a string or a small count"))
    });
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?.map_or(Ok(usual), TryInto::try_into);
    let style = Style {
        ensure_ascii: flag(options.get::<Option<Value>>("ensure_ascii")?.or(ensure_ascii)),
        indent: indent.transpose()?,
        separators: separators.map_err(|_| invalid("separators must be two strings"))?,
        sort_keys: flag(options.get("sort_keys")?),
    };
    options.assert_all_used()?;
    style.write(value, 0)
}

/// Python's `repr`. Rust's changes to an exponent at the same sizes, but gives it no sign and no second digit.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let exponent = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    exponent.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

impl Style {
    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escaped = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        quoted.encode_utf16().map(escaped).collect()
    }

    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (items, [open, close]): (Result<Vec<_>, _>, _) = match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("the value is nested too deeply for JSON")),
            ValueKind::None => return Ok("null".into()),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number if value.is_integer() => return Ok(value.to_string()),
            ValueKind::Number => return Ok(float(value.clone().try_into()?)),
            ValueKind::String => return Ok(self.string(value.as_str().unwrap_or_default())),
            ValueKind::Seq | ValueKind::Iterable => {
                (value.try_iter()?.map(|item| self.write(&item, depth + 1)).collect(), ['[', ']'])
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = key.as_str().map_or_else(|| self.write(key, depth + 1), |name| Ok(name.into()))?;
                    Ok(self.string(&name) + &self.separators[1] + &self.write(&value.get_item(key)?, depth + 1)?)
                };
                (keys.iter().map(entry).collect(), ['{', '}'])
            }
            kind => return Err(invalid(format_args!("a value that is {kind} has no JSON"))),
        };
        let items = items?;
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [inner, outer] =
            [depth + 1, depth].map(|depth| indent.map_or(String::new(), |unit| "\n".to_owned() + &unit.repeat(depth)));
        Ok(format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.separators[0]))))
    }
}
