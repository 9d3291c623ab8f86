//! Writes the Rust side of the kernels, and the assertions that both sides agree on every layout.

use std::{fmt::Write, path::PathBuf};

use crate::Result;
use crate::params::Header;
use crate::sources::Module;

/// C++ that compiles only if the headers mean what the build script read.
pub fn layout_checks(headers: &[Header]) -> String {
    let mut text = String::from("#include <stddef.h>\n");
    for Header { path, namespace, constants, structs } in headers {
        text += &format!("#include \"{path}\"\n");
        for (name, value) in constants {
            text += &format!("static_assert({namespace}::{name} == {value});\n");
        }
        for item in structs {
            let name = format!("{namespace}::{}", item.name);
            text += &format!("static_assert(sizeof({name}) == {});\n", item.layout.size);
            for field in &item.fields {
                text += &format!("static_assert(offsetof({name}, {}) == {});\n", field.name, field.offset);
            }
        }
    }
    text
}

/// The contents of `crate::kernels`. `images` are the modules' fatbins in order, or none without the `cuda` feature.
pub fn rust(headers: &[Header], modules: &[Module], images: &[PathBuf]) -> Result<String> {
    let mut text = String::new();
    write_params(&mut text, headers)?;
    let mut entries = String::new();
    for (index, module) in modules.iter().enumerate() {
        let image = images.get(index).map_or("&[]".into(), |path| format!("include_bytes!({path:?})"));
        writeln!(text, "static MODULE_{index}: Module = Module {{ name: {:?}, image: {image} }};", module.name)?;
        for kernel in &module.kernels {
            let mut found = headers.iter().flat_map(|header| &header.structs).filter(|item| item.name == kernel.params);
            let (Some(params), None) = (found.next(), found.next()) else {
                let (name, params) = (&kernel.name, &kernel.params);
                return Err(format!("{name} takes {params}, which must be defined in exactly one params.cuh").into());
            };
            let (name, item, params) = (&kernel.name, kernel.name.to_uppercase(), &params.layout.rust_type);
            writeln!(text, "pub(crate) static {item}: Kernel<{params}> = Kernel::new(&MODULE_{index}, {name:?});")?;
            write!(entries, "&{item}.entry, ")?;
        }
    }
    writeln!(text, "/// Every embedded kernel.\n#[cfg(feature = \"driver-hook\")]")?;
    writeln!(text, "pub static KERNELS: &[&crate::device::KernelEntry] = &[{entries}];")?;
    Ok(text)
}

/// One Rust module for each folder. `headers` are sorted by folder, so a folder's children follow it.
fn write_params(text: &mut String, headers: &[Header]) -> Result<()> {
    let mut open = Vec::new();
    for header in headers {
        let folders = header.folders();
        while !folders.starts_with(&open) {
            open.pop();
            writeln!(text, "}}")?;
        }
        for folder in &folders[open.len()..] {
            writeln!(text, "#[allow(dead_code)]\npub(crate) mod {folder} {{")?;
        }
        open = folders;
        for (name, value) in &header.constants {
            writeln!(text, "pub(crate) const {}: i32 = {value};", constant_name(name))?;
        }
        for item in &header.structs {
            let name = &item.name;
            writeln!(text, "#[derive(Debug, Clone, Copy, Default)]\n#[repr(C)]\npub(crate) struct {name} {{")?;
            for field in &item.fields {
                writeln!(text, "    pub r#{}: {},", field.name, field.rust_type)?;
            }
            writeln!(text, "}}\nconst _: () = {{\n    assert!(size_of::<{name}>() == {});", item.layout.size)?;
            for field in &item.fields {
                writeln!(text, "    assert!(std::mem::offset_of!({name}, r#{}) == {});", field.name, field.offset)?;
            }
            writeln!(text, "}};")?;
        }
    }
    Ok(text.write_str(&"}\n".repeat(open.len()))?)
}

/// `kChunkSize` becomes `CHUNK_SIZE`.
fn constant_name(name: &str) -> String {
    let mut result = String::new();
    let mut after_capital = true;
    for c in name.strip_prefix('k').unwrap_or(name).chars() {
        if c.is_ascii_uppercase() && !after_capital {
            result.push('_');
        }
        after_capital = c.is_ascii_uppercase();
        result.push(c.to_ascii_uppercase());
    }
    result
}
