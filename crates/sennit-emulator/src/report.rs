//! Turns the code addresses in a fault's report into source lines.

use std::{env, process::Command};

const CRATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/");

/// Replaces each `@hex` by a footnote that lists its lines, innermost first. Without `addr2line` the addresses stay.
pub fn with_source_lines(report: &str) -> String {
    let mut parts = report.split(" @");
    let mut text = parts.next().unwrap_or_default().to_owned();
    let mut addresses = Vec::new();
    for part in parts {
        let (address, rest) = part.split_at(part.find(|c: char| !c.is_ascii_hexdigit()).unwrap_or(part.len()));
        if address != "0" {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
            text += &format!(" [{}]", addresses.iter().take_while(|&&other| other != address).count() + 1);
        }
        text += rest;
    }
    if addresses.is_empty() {
        return text;
    }
    let Some(listing) = addr2line(&addresses) else { return report.to_owned() };
    let mut footnote = 0;
    for line in listing.lines() {
        if line.starts_with("0x") {
            footnote += 1;
            text += &format!("\n  [{footnote}]");
        } else if !line.contains("include/primitives/") {
            let place = line.split(" (discriminator").next().unwrap_or(line);
            text += &format!(" {}", place.trim_start_matches(CRATE).trim_start_matches("../../"));
        }
    }
    text
}

fn addr2line(addresses: &[&str]) -> Option<String> {
    let output = Command::new("addr2line").arg("-aie").arg(env::current_exe().ok()?).args(addresses).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
