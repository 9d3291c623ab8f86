//! The GPUs that get machine code of the portable kernels, so that the driver need not compile them.

/// Code for a major version also runs on its later minor versions: 80 serves Ampere and Ada.
const USUAL: [&str; 4] = ["80", "90", "100", "120"];

/// nvcc's flag. `known` is what its `--list-gpu-code` prints, and `chosen` the user's list, such as `"80,90"`.
///
/// PTX is always there, for the other GPUs. Before CUDA 12.8, those include Blackwell.
pub fn portable_target(known: &str, chosen: Option<&str>) -> Result<String, String> {
    let known: Vec<_> = known.split_whitespace().filter_map(|code| code.strip_prefix("sm_")).collect();
    let usable = |name: &&str| known.contains(name) && name.parse().is_ok_and(|number: u32| number >= 80);
    let names: Vec<_> = match chosen {
        Some(list) => list.split([',', ';', ' ']).filter(|name| !name.is_empty()).collect(),
        None => USUAL.into_iter().filter(usable).collect(),
    };
    if let Some(name) = names.iter().find(|name| !usable(name)) {
        let known = known.iter().copied().filter(usable).collect::<Vec<_>>().join(", ");
        return Err(format!("SENNIT_ARCHITECTURES names {name:?}: with this nvcc, expected some of {known}"));
    }
    let codes: String = names.iter().map(|name| format!("sm_{name},")).collect();
    Ok(format!("-gencode=arch=compute_80,code=[{codes}compute_80]"))
}
