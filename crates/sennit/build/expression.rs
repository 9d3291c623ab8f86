//! Evaluates the integer constants of a `params.cuh`.

use std::collections::HashMap;

/// Binary operators, from the loosest to the tightest.
const LEVELS: [&[&str]; 3] = [&["<<", ">>"], &["+", "-"], &["*", "/", "%"]];

/// The value of an expression over decimal numbers, known constants, parentheses and the operators above.
pub fn evaluate(text: &str, constants: &HashMap<String, i32>) -> Option<i32> {
    let text = text.trim();
    for operators in LEVELS {
        let mut depth = 0;
        // The last operator outside parentheses is the one applied last.
        for (at, c) in text.char_indices().rev() {
            depth += i32::from(c == ')') - i32::from(c == '(');
            let left = &text[..at];
            let follows_a_value = left.trim_end().ends_with(|c: char| c.is_ascii_alphanumeric() || c == ')');
            let Some(operator) = operators.iter().find(|&&operator| text[at..].starts_with(operator)) else { continue };
            if depth == 0 && follows_a_value {
                let (a, b) = (evaluate(left, constants)?, evaluate(&text[at + operator.len()..], constants)?);
                return match *operator {
                    "<<" => a.checked_shl(b as u32),
                    ">>" => a.checked_shr(b as u32),
                    "+" => a.checked_add(b),
                    "-" => a.checked_sub(b),
                    "*" => a.checked_mul(b),
                    "/" => a.checked_div(b),
                    _ => a.checked_rem(b),
                };
            }
        }
    }
    match text.strip_prefix('(').and_then(|text| text.strip_suffix(')')) {
        Some(inner) => evaluate(inner, constants),
        None => text.parse().ok().or_else(|| constants.get(text.rsplit("::").next()?).copied()),
    }
}
