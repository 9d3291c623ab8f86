//! Continues a prompt with a Qwen3.5 model from a Hugging Face folder, and prints the text as it comes.
//!
//!     cargo run --example generate -- FOLDER "prompt"

use std::error::Error;
use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use sennit::models::Qwen35;
use sennit::{DType, Device, Stream};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const USAGE: &str = "usage: generate FOLDER PROMPT [--max-tokens N] [--device cpu|cuda|cuda:N] [--dtype NAME]

  --max-tokens  the most tokens to add (default: 256)
  --device      default: the first GPU, or the CPU if there is none
  --dtype       bfloat16, float16 or float32 (default: that of the weights)
  --            takes what follows as it is, for a prompt that looks like an option";

struct Request {
    folder: PathBuf,
    prompt: String,
    max_tokens: u32,
    device: Option<Device>,
    dtype: Option<DType>,
}

fn main() -> ExitCode {
    let outcome = parse(std::env::args_os().skip(1)).and_then(|request| match request {
        Some(request) => generate(&request, &mut io::stdout()),
        None => Ok(writeln!(io::stdout(), "{USAGE}")?),
    });
    match outcome {
        Err(error) if error.downcast_ref::<io::Error>().is_none_or(|it| it.kind() != io::ErrorKind::BrokenPipe) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// `None` asks for help.
fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Option<Request>> {
    let (mut plain, mut max_tokens, mut device, mut dtype) = (Vec::new(), 256, None, None);
    while let Some(word) = words.next() {
        let Some(option @ ("--max-tokens" | "--device" | "--dtype")) = word.to_str() else {
            match word.to_str() {
                Some("-h" | "--help") => return Ok(None),
                Some("--") => plain.extend(&mut words),
                _ => plain.push(word),
            }
            continue;
        };
        let value = words.next().ok_or_else(|| format!("{option} needs a value"))?.to_string_lossy().into_owned();
        let refusal = || format!("{option} is {value:?}\n{USAGE}");
        match option {
            "--max-tokens" => max_tokens = value.parse().map_err(|_| refusal())?,
            "--device" => device = Some(parse_device(&value).ok_or_else(refusal)?),
            _ => {
                let named = [DType::BF16, DType::F16, DType::F32].into_iter().find(|dtype| dtype.name() == value);
                dtype = Some(named.ok_or_else(refusal)?);
            }
        }
    }
    let [folder, prompt] =
        plain.try_into().map_err(|got| format!("expected a folder and a prompt: {got:?}\n{USAGE}"))?;
    let prompt = prompt.into_string().map_err(|_| "the prompt is not UTF-8")?;
    Ok(Some(Request { folder: folder.into(), prompt, max_tokens, device, dtype }))
}

fn parse_device(name: &str) -> Option<Device> {
    match name {
        "cpu" => Some(Device::Cpu),
        "cuda" => Some(Device::Cuda(0)),
        _ => name.strip_prefix("cuda:")?.parse().ok().map(Device::Cuda),
    }
}

fn best_device() -> Device {
    Device::gpus().map(|gpus| gpus.first().copied().unwrap_or(Device::Cpu)).unwrap_or_else(|why| {
        eprintln!("running on the CPU: {why}");
        Device::Cpu
    })
}

/// transformers saves the truncation and padding of a tokenizer's latest call with it, and ignores them when it loads.
fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let mut tokenizer: Tokenizer = fs::read_to_string(path)?.trim_start_matches('\u{feff}').parse()?;
    tokenizer.with_truncation(None)?.with_padding(None);
    Ok(tokenizer)
}

fn generate(request: &Request, out: &mut impl Write) -> Result<()> {
    let stream = Stream::new(request.device.unwrap_or_else(best_device))?;
    let model = Qwen35::load(&stream, &request.folder, request.dtype)?;
    let path = request.folder.join("tokenizer.json");
    let tokenizer = read_tokenizer(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    let encoding = tokenizer.encode_fast(request.prompt.as_str(), true)?;
    let prompt = encoding.get_ids();
    if prompt.is_empty() {
        return Err("the prompt is empty: the model needs a token to continue from".into());
    }
    let stop = &model.config().eos_token_ids;

    let mut sequence = model.sequence(prompt.len() + request.max_tokens as usize)?;
    let began = Instant::now();
    sequence.feed(prompt)?;
    sequence.greedy()?;
    let prefill = began.elapsed();
    // A token may hold part of a character, so the decoder keeps bytes back until they are whole.
    let mut decoder = tokenizer.decode_stream(false);
    for token in sequence.generate(stop) {
        let token = token?;
        if !stop.contains(&token)
            && let Some(text) = decoder.step(token)?
        {
            write!(out, "{text}")?;
            out.flush()?;
        }
    }
    writeln!(out)?;
    stream.synchronize()?;
    let (added, decode) = (sequence.len() - prompt.len(), began.elapsed() - prefill);
    let (dtype, device, rate) = (model.dtype(), stream.device(), added as f64 / decode.as_secs_f64());
    eprintln!(
        "{dtype} on {device}: {} tokens read in {prefill:.1?}, {added} added at {rate:.1} a second",
        prompt.len()
    );
    Ok(())
}
