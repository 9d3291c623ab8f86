//! Streams a language model's reply to a prompt.
//!
//!     cargo run --example generate -- MODEL "prompt"

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs};

use sennit::models::{Chat, Model, Sampling, Tokenizer};
use sennit::{DType, Device, Stream};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const USAGE: &str = "usage: generate MODEL PROMPT [OPTIONS]

  MODEL           a folder, or the name of a model that `hf download` has fetched
  --max-tokens N  the most tokens to add (default: 256)
  --device NAME   cpu, cuda or cuda:N (default: the first GPU, or the CPU if there is none)
  --dtype NAME    bfloat16, float16 or float32 (default: that of the weights)
  --raw           continue the prompt, without the chat template
  --sample        sample as the model recommends (default: greedy)
  --seed N        sample with this seed
  --              takes what follows as it is, for a prompt that looks like an option";

#[derive(Default)]
struct Request {
    model: PathBuf,
    prompt: String,
    max_tokens: u32,
    device: Option<Device>,
    dtype: Option<DType>,
    raw: bool,
    sample: bool,
    seed: Option<u64>,
}

fn main() -> ExitCode {
    let outcome = parse(env::args_os().skip(1)).and_then(|request| match request {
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
    let (mut plain, mut request) = (Vec::new(), Request { max_tokens: 256, ..Request::default() });
    while let Some(word) = words.next() {
        let Some(option @ ("--max-tokens" | "--device" | "--dtype" | "--seed")) = word.to_str() else {
            match word.to_str() {
                Some("-h" | "--help") => return Ok(None),
                Some("--") => plain.extend(&mut words),
                Some("--raw") => request.raw = true,
                Some("--sample") => request.sample = true,
                _ => plain.push(word),
            }
            continue;
        };
        let value = words.next().ok_or_else(|| format!("{option} needs a value"))?.to_string_lossy().into_owned();
        let refusal = || format!("{option} is {value:?}\n{USAGE}");
        match option {
            "--max-tokens" => request.max_tokens = value.parse().map_err(|_| refusal())?,
            "--seed" => request.seed = Some(value.parse().map_err(|_| refusal())?),
            "--device" => request.device = Some(parse_device(&value).ok_or_else(refusal)?),
            _ => {
                let named = [DType::BF16, DType::F16, DType::F32].into_iter().find(|dtype| dtype.name() == value);
                request.dtype = Some(named.ok_or_else(refusal)?);
            }
        }
    }
    let [model, prompt] = plain.try_into().map_err(|got| format!("expected a model and a prompt: {got:?}\n{USAGE}"))?;
    let prompt = prompt.into_string().map_err(|_| "the prompt is not UTF-8")?;
    Ok(Some(Request { model: model.into(), prompt, ..request }))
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

/// The folder of this name, or else the snapshot that Hugging Face's cache has under it.
fn find(model: &Path) -> Result<PathBuf> {
    let under = |variable, rest| Some(PathBuf::from(env::var_os(variable)?).join(rest));
    let cached = || {
        let cache = (under("HF_HUB_CACHE", "").or_else(|| under("HF_HOME", "hub")))
            .or_else(|| under("XDG_CACHE_HOME", "huggingface/hub"))
            .or_else(|| under("HOME", ".cache/huggingface/hub"))?;
        let home = cache.join(format!("models--{}", model.to_str()?.replace('/', "--")));
        Some(home.join("snapshots").join(fs::read_to_string(home.join("refs/main")).ok()?.trim()))
    };
    let absent = || format!("{0} is no folder: if it is a name on the Hub, run `hf download {0}`", model.display());
    Ok(model.exists().then(|| model.into()).or_else(cached).ok_or_else(absent)?)
}

fn generate(request: &Request, out: &mut impl Write) -> Result<()> {
    if request.prompt.is_empty() {
        return Err("the prompt is empty: the model needs a token to continue from".into());
    }
    let (folder, stream) = (find(&request.model)?, Stream::new(request.device.unwrap_or_else(best_device))?);
    let (model, tokenizer) = (Model::load(&stream, &folder, request.dtype)?, Tokenizer::load(&folder)?);
    let prompt = match tokenizer.has_chat_template() && !request.raw {
        true => tokenizer.encode_chat(&Chat::for_reply().with("user", &request.prompt))?,
        false => tokenizer.encode(&request.prompt)?,
    };
    let mut sampling = if request.sample || request.seed.is_some() { model.sampling()? } else { Sampling::GREEDY };
    if sampling.temperature == Some(0.0) {
        return Err("generation_config.json has a temperature of 0: raise it, or leave out --sample and --seed".into());
    }
    sampling.seed = request.seed;

    let capacity = model.capacity_for(prompt.len(), request.max_tokens as usize);
    let mut batch =
        model.batch(1, capacity.map_err(|why| why.to_string().replace("max_new_tokens", "--max-tokens"))?)?;
    batch.add(&prompt, &sampling)?;
    let (began, mut times, mut text) = (Instant::now(), Vec::new(), tokenizer.text_stream());
    for _ in 0..request.max_tokens {
        let token = batch.step()?[0].id;
        times.push(began.elapsed().as_secs_f64());
        if model.config().eos_token_ids.contains(&token) {
            break;
        }
        write!(out, "{}", text.push(token)?)?;
        out.flush()?;
    }
    writeln!(out, "{}", text.finish()?)?;
    if let [first, rest @ ..] = &times[..] {
        let rate = rest.last().map(|last| format!(" at {:.1} tokens a second", rest.len() as f64 / (last - first)));
        let (dtype, device, rate) = (model.dtype(), stream.device(), rate.unwrap_or_default());
        eprintln!("{dtype} on {device}: {} tokens read in {first:.2} s, {} added{rate}", prompt.len(), times.len());
    }
    Ok(())
}
