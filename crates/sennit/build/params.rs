//! Reads the structs and constants of every `params.cuh`, and lays the structs out by C's rules.
//!
//! The grammar is small on purpose. nvcc and rustc both check what is read here: see [`crate::generate`].

use std::collections::HashMap;

use crate::Result;
use crate::expression::evaluate;
use crate::sources::{Sources, is_identifier, without_comments};

pub struct Header {
    /// Its path under `kernels/`.
    pub path: String,
    /// The C++ namespace of its contents.
    pub namespace: String,
    pub constants: Vec<(String, i32)>,
    pub structs: Vec<Struct>,
}

pub struct Struct {
    pub name: String,
    pub layout: Layout,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: String,
    pub rust_type: String,
    pub offset: usize,
}

/// A type as Rust spells it, with its size and alignment.
#[derive(Clone)]
pub struct Layout {
    pub rust_type: String,
    pub size: usize,
    pub alignment: usize,
}

impl Layout {
    fn scalar(rust_type: &str, size: usize) -> Self {
        Self { rust_type: rust_type.into(), size, alignment: size }
    }
}

impl Header {
    /// The folders between `kernels/` and the file, which become Rust modules.
    pub fn folders(&self) -> Vec<&str> {
        let mut parts: Vec<_> = self.path.split('/').collect();
        parts.pop();
        parts
    }
}

/// What the headers that were read so far define.
#[derive(Clone, Default)]
struct Scope {
    types: HashMap<String, Layout>,
    constants: HashMap<String, i32>,
}

pub fn parse(sources: &Sources) -> Result<Vec<Header>> {
    let mut files: Vec<_> = sources.files.iter().filter(|(path, _)| path.ends_with("/params.cuh")).collect();
    // A header has more includes than any that it includes, so this puts definitions before their uses.
    files.sort_by_key(|(_, text)| sources.includes(text).len());
    let mut headers: Vec<Header> = Vec::new();
    for (path, text) in files {
        let includes = sources.includes(text);
        let mut scope = Scope::default();
        for header in headers.iter().filter(|header| includes.contains(header.path.as_str())) {
            scope.constants.extend(header.constants.iter().cloned());
            scope.types.extend(header.structs.iter().map(|item| (item.name.clone(), item.layout.clone())));
        }
        headers.push(parse_header(path, text, scope)?);
    }
    headers.sort_by(|a, b| a.folders().cmp(&b.folders()));
    Ok(headers)
}

fn parse_header(path: &str, text: &str, mut scope: Scope) -> Result<Header> {
    let mut header = Header { path: path.into(), namespace: String::new(), constants: vec![], structs: vec![] };
    let mut open: Option<Struct> = None;
    for (number, line) in without_comments(text).lines().map(str::trim).enumerate() {
        let expected = |what| format!("kernels/{path}:{}: expected {what}, but found `{line}`", number + 1);
        if line.is_empty() {
            continue;
        } else if let Some(mut item) = open.take_if(|_| line == "};") {
            item.layout.size = item.layout.size.next_multiple_of(item.layout.alignment);
            scope.types.insert(item.name.clone(), item.layout.clone());
            header.structs.push(item);
        } else if let Some(item) = &mut open {
            let (name, layout) = parse_field(line, &scope).ok_or_else(|| {
                expected("one field: a fixed-width integer, float, pointer, TensorMap or struct, or an array of them")
            })?;
            let offset = item.layout.size.next_multiple_of(layout.alignment);
            item.layout.size = offset + layout.size;
            item.layout.alignment = item.layout.alignment.max(layout.alignment);
            item.fields.push(Field { name: name.into(), rust_type: layout.rust_type, offset });
        } else if let Some(rest) = line.strip_prefix("struct ") {
            let name = rest.strip_suffix(" {").filter(|name| is_identifier(name));
            let name = name.ok_or_else(|| expected("`struct Name {`"))?;
            let rust_type = format!("crate::kernels::{}::{name}", header.folders().join("::"));
            open =
                Some(Struct { name: name.into(), layout: Layout { rust_type, size: 0, alignment: 1 }, fields: vec![] });
        } else if let Some(rest) = line.strip_prefix("constexpr int ") {
            let (name, value) = rest
                .strip_suffix(';')
                .and_then(|rest| rest.split_once(" = "))
                .and_then(|(name, value)| Some((name.to_string(), evaluate(value, &scope.constants)?)))
                .ok_or_else(|| {
                    expected("`constexpr int kName = value;`, made of numbers, constants and + - * / % << >>")
                })?;
            scope.constants.insert(name.clone(), value);
            header.constants.push((name, value));
        } else if let Some(name) = line.strip_prefix("namespace ").and_then(|rest| rest.strip_suffix(" {")) {
            header.namespace += &format!("::{name}");
        }
    }
    Ok(header)
}

/// Reads `type name;` or `type name[length];`.
fn parse_field<'a>(line: &'a str, scope: &Scope) -> Option<(&'a str, Layout)> {
    let line = line.strip_suffix(';').filter(|line| !line.contains([',', ';', '=']))?;
    let (line, length) = match line.strip_suffix(']').and_then(|line| line.split_once('[')) {
        Some((line, length)) => (line, Some(usize::try_from(evaluate(length, &scope.constants)?).ok()?)),
        None => (line, None),
    };
    let (c_type, name) = line.rsplit_once(' ').filter(|(_, name)| is_identifier(name))?;
    let mut layout = match c_type.rsplit("::").next()? {
        pointer if pointer.contains('*') => Layout::scalar("crate::DevicePtr", 8),
        "TensorMap" => Layout::scalar("crate::device::TensorMap", 128),
        "float" => Layout::scalar("f32", 4),
        "int" | "int32_t" => Layout::scalar("i32", 4),
        "int64_t" => Layout::scalar("i64", 8),
        "uint8_t" => Layout::scalar("u8", 1),
        "uint16_t" => Layout::scalar("u16", 2),
        "uint32_t" => Layout::scalar("u32", 4),
        "uint64_t" => Layout::scalar("u64", 8),
        "bool" => Layout::scalar("bool", 1),
        other => scope.types.get(other)?.clone(),
    };
    if let Some(length) = length {
        layout.rust_type = format!("[{}; {length}]", layout.rust_type);
        layout.size *= length;
    }
    Some((name, layout))
}
