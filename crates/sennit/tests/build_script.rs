//! What the build script reads from kernel sources.
#![allow(dead_code)]

#[path = "../build/architectures.rs"]
mod architectures;
#[path = "../build/expression.rs"]
mod expression;
#[path = "../build/params.rs"]
mod params;
#[path = "../build/sources.rs"]
mod sources;

use sources::Sources;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn sources(files: &[(&str, &str)]) -> Sources {
    Sources { root: "".into(), files: files.iter().map(|&(path, text)| (path.into(), text.into())).collect() }
}

#[test]
fn constants_follow_the_precedence_of_c() {
    let known = [("kChunk".to_string(), 64)].into();
    for (text, value) in [("2 + 3 * 4", 14), ("10 - 3 - 2", 5), ("(1 + 2) * (kChunk / -2)", -96), ("1 << 2 + 1", 8)] {
        assert_eq!(expression::evaluate(text, &known), Some(value), "{text}");
    }
    for text in ["1 / 0", "kOther", "1 << 40", "sizeof(int)"] {
        assert_eq!(expression::evaluate(text, &known), None, "{text}");
    }
}

#[test]
fn structs_are_laid_out_across_headers() {
    let inner = "constexpr int kRank = 3;\nstruct Rows {\n  const void* base;  // Or null.\n  int sizes[kRank];\n};";
    let outer =
        "#include \"b/params.cuh\"\nstruct Outer {\n  float scale;\n  Rows rows;\n  TensorMap map;\n  bool on;\n};";
    let headers = params::parse(&sources(&[("a/params.cuh", outer), ("b/params.cuh", inner)])).unwrap();
    let outer = &headers[0].structs[0];
    assert_eq!(outer.fields.iter().map(|field| field.offset).collect::<Vec<_>>(), [0, 8, 128, 256]);
    assert_eq!((outer.layout.size, headers[1].structs[0].layout.size), (384, 24));
}

#[test]
fn a_field_outside_the_grammar_is_refused_with_its_line() {
    for field in ["int a, b;", "long a;", "int a = 1;", "int a : 3;", "void* a; int b;"] {
        let text = format!("struct Params {{\n  {field}\n}};");
        let error = params::parse(&sources(&[("a/params.cuh", &text)])).err().unwrap().to_string();
        assert!(error.starts_with("kernels/a/params.cuh:2:"), "{error}");
    }
}

#[test]
fn kernels_are_found_across_lines_and_not_in_comments() {
    let text =
        "// SENNIT_KERNEL(1, 1) old(SENNIT_PARAMS(P) p)\nSENNIT_KERNEL(f(2) * 32, 1)\nscan(SENNIT_PARAMS(a::P) p) {}";
    let modules = sources(&[("a/scan.cu", text)]).modules().unwrap();
    let found: Vec<_> = modules[0].kernels.iter().map(|kernel| (&*kernel.name, &*kernel.params)).collect();
    assert_eq!(found, [("scan", "P")]);
    assert!(sources(&[("a/scan.cu", "SENNIT_KERNEL(32, 1) scan_##N(SENNIT_PARAMS(P) p)")]).modules().is_err());
}

#[test]
fn each_architecture_that_nvcc_knows_gets_machine_code() {
    let (old, new) = ("sm_75\nsm_80\nsm_89\nsm_90\n", "sm_75\nsm_80\nsm_90\nsm_100\nsm_103\nsm_120\n");
    for (known, chosen, codes) in
        [(new, None, "sm_80,sm_90,sm_100,sm_120"), (old, None, "sm_80,sm_90"), (old, Some("89, 90"), "sm_89,sm_90")]
    {
        let flag = architectures::portable_target(known, chosen).unwrap();
        assert_eq!(flag, format!("-gencode=arch=compute_80,code=[{codes},compute_80]"));
    }
    for chosen in ["120", "75", "9.0"] {
        let error = architectures::portable_target(old, Some(chosen)).unwrap_err();
        assert!(error.contains(chosen) && error.ends_with("80, 89, 90"), "{error}");
    }
}
