//! Models that say what a test wants: one Llama layer, whose heads copy the last tokens and whose MLP looks them up.

use std::fs;
use std::path::Path;

use deltafin_text::{Codec, Specials};
use serde_json::{Map, json};
use tempfile::TempDir;

use super::{TestServer, repo};

/// A character whose first byte is the cue.
pub const CUE: &str = "\u{f0000}";
pub const END_OF_TURN: &str = "<|close|>message<|sep|><|end_of_msg|>";

const VOCAB: usize = 1 << BITS;
const BITS: usize = 12;
const HEAD_WIDTH: usize = 32;
/// The slowest pair of a head hardly turns, and no two offsets look alike to all the others.
const THETA: f32 = 1e8;
const LONGEST_MATCH: usize = 48;
/// The stream is a constant, whether this token is the cue, whether any was, the answer, and the tokens from the newest.
const ONE: usize = 0;
const IS_CUE: usize = 1;
const SAW_CUE: usize = 2;
const ANSWER: usize = 3;
const TOKENS: usize = ANSWER + BITS;

struct Matrix(usize, Vec<f32>);

impl Matrix {
    fn new(rows: usize, columns: usize) -> Self {
        Self(columns, vec![0.0; rows * columns])
    }

    fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.1[row * self.0..][..self.0]
    }
}

fn code(id: u32) -> [f32; BITS] {
    std::array::from_fn(|bit| if id >> bit & 1 == 1 { 1.0 } else { -1.0 })
}

/// After these tokens, newest first, and with or without the cue before them, this one comes.
struct Rule {
    context: Vec<u32>,
    saw_cue: bool,
    next: u32,
}

/// Each context is cut to the shortest that tells its rule from all that disagree with it.
fn rules(opening: &[u32], scripts: [Vec<u32>; 2]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for (saw_cue, script) in [false, true].into_iter().zip(scripts) {
        let context = |at: usize| opening.iter().chain(&script[..at]).rev().copied().take(LONGEST_MATCH);
        for (at, &next) in script.iter().enumerate() {
            let rivals = (0..script.len()).filter(|&other| script[other] != next);
            let shared = rivals.map(|other| context(at).zip(context(other)).take_while(|(a, b)| a == b).count());
            rules.push(Rule { context: context(at).take(1 + shared.max().unwrap_or(0)).collect(), saw_cue, next });
        }
    }
    rules
}

fn write_weights(folder: &Path, rules: &[Rule], cue: u32, otherwise: u32) {
    let heads = rules.iter().map(|rule| rule.context.len()).max().unwrap();
    let hidden = (TOKENS + heads * BITS).next_multiple_of(32);
    let inner = (rules.len() + 1).next_multiple_of(32);
    let [mut embedding, mut head] = [(); 2].map(|()| Matrix::new(VOCAB, hidden));
    for id in 0..VOCAB {
        let row = embedding.row(id);
        row[ONE] = 1.0;
        row[IS_CUE] = if id as u32 == cue { 1.0 } else { -1.0 };
        row[TOKENS..][..BITS].copy_from_slice(&code(id as u32));
        head.row(id)[ANSWER..][..BITS].copy_from_slice(&code(id as u32).map(|bit| 8.0 * bit));
    }

    // Head 0 looks for the cue, and head n at the token n places back.
    let [mut queries, mut keys, mut values] = [(); 3].map(|()| Matrix::new(heads * HEAD_WIDTH, hidden));
    let mut output = Matrix::new(hidden, heads * HEAD_WIDTH);
    let pairs = HEAD_WIDTH / 2;
    queries.row(pairs - 1)[ONE] = 200.0;
    keys.row(pairs - 1)[IS_CUE] = 1.0;
    values.row(0)[IS_CUE] = 1.0;
    output.row(SAW_CUE)[0] = 1.0;
    for back in 1..heads {
        let first = back * HEAD_WIDTH;
        for pair in 0..pairs {
            let (sine, cosine) = (back as f32 * THETA.powf(-(pair as f32) / pairs as f32)).sin_cos();
            queries.row(first + pair)[ONE] = 200.0 * cosine;
            queries.row(first + pairs + pair)[ONE] = -200.0 * sine;
            keys.row(first + pair)[ONE] = 1.0;
        }
        for bit in 0..BITS {
            values.row(first + bit)[TOKENS + bit] = 1.0;
            output.row(TOKENS + back * BITS + bit)[first + bit] = 1.0;
        }
    }

    // A unit's gate is 16 if all its bits match, and at most -16 if not.
    let [mut gate, mut up] = [(); 2].map(|()| Matrix::new(inner, hidden));
    let mut down = Matrix::new(hidden, inner);
    for (unit, rule) in rules.iter().enumerate() {
        let bits = Vec::from_iter(rule.context.iter().flat_map(|&id| code(id)).map(|bit| 16.0 * bit));
        let row = gate.row(unit);
        row[TOKENS..][..bits.len()].copy_from_slice(&bits);
        row[SAW_CUE] = if rule.saw_cue { 16.0 } else { -16.0 };
        row[ONE] = -16.0 * bits.len() as f32;
    }
    gate.row(rules.len())[ONE] = 2.0;
    for (unit, next) in rules.iter().map(|rule| rule.next).chain([otherwise]).enumerate() {
        up.row(unit)[ONE] = 1.0;
        code(next).into_iter().enumerate().for_each(|(bit, sign)| down.row(ANSWER + bit)[unit] = sign);
    }

    // Every value in use is 1 or -1, so these norms change nothing.
    let norm = |used: usize| Matrix(0, vec![(used as f32 / hidden as f32).sqrt(); hidden]);
    let tensors = [
        ("model.embed_tokens", embedding),
        ("model.layers.0.input_layernorm", norm(2 + BITS)),
        ("model.layers.0.self_attn.q_proj", queries),
        ("model.layers.0.self_attn.k_proj", keys),
        ("model.layers.0.self_attn.v_proj", values),
        ("model.layers.0.self_attn.o_proj", output),
        ("model.layers.0.post_attention_layernorm", norm(3 + heads * BITS)),
        ("model.layers.0.mlp.gate_proj", gate),
        ("model.layers.0.mlp.up_proj", up),
        ("model.layers.0.mlp.down_proj", down),
        ("model.norm", norm(hidden)),
        ("lm_head", head),
    ];
    let mut header = Map::new();
    let mut data = Vec::new();
    for (name, Matrix(columns, values)) in tensors {
        let shape = values.len().checked_div(columns).map_or(vec![values.len()], |rows| vec![rows, columns]);
        let offsets = [data.len(), data.len() + 4 * values.len()];
        header.insert(format!("{name}.weight"), json!({"dtype": "F32", "shape": shape, "data_offsets": offsets}));
        data.extend(values.into_iter().flat_map(f32::to_le_bytes));
    }
    let header = serde_json::to_vec(&header).unwrap();
    fs::write(folder.join("model.safetensors"), [&header.len().to_le_bytes()[..], &header, &data].concat()).unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 1,
        "num_attention_heads": heads, "head_dim": HEAD_WIDTH, "vocab_size": VOCAB, "rms_norm_eps": 1e-12,
        "rope_theta": THETA, "max_position_embeddings": 65536, "tie_word_embeddings": false,
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

/// As K3 writes a text: each piece of a tag is encoded alone.
fn spell(codec: &Codec, text: &str) -> Vec<u32> {
    let pieces = text.split_inclusive('"').flat_map(|piece| match piece.strip_suffix("=\"") {
        Some(start) => {
            let (before, key) = start.split_at(start.rfind(' ').unwrap_or(0));
            [before, key, "=\""]
        }
        None => piece.strip_suffix('"').map_or([piece, "", ""], |value| [value, "\"", ""]),
    });
    pieces.flat_map(|piece| codec.tokenizer().encode(piece, Specials::Allowed).unwrap()).collect()
}

pub struct Scripted(pub TempDir);

impl Scripted {
    /// In K3's format with a token for each byte. The script follows the opening of this element.
    pub fn k3(element: &str, script: &str) -> Self {
        Self::k3_with("fixtures/k3-tiny", element, [script; 2])
    }

    /// With this model's tokenizer. The second script is followed once the prompt has held the [`CUE`].
    pub fn k3_with(model: &str, element: &str, scripts: [&str; 2]) -> Self {
        let folder = TempDir::new().unwrap();
        for name in ["tiktoken.model", "tokenizer_config.json"] {
            fs::copy(repo(model).join(name), folder.path().join(name)).unwrap();
        }
        let opening = format!("<|open|>message role=\"assistant\"<|sep|><|open|>{element}<|sep|>");
        Self::write(folder, &opening, scripts, "<|close|>")
    }

    /// With qwen-mini's tokenizer, and a template whose prompts end with `opening`.
    pub fn templated(template: &str, opening: &str, scripts: [&str; 2]) -> Self {
        let folder = TempDir::new().unwrap();
        fs::copy(repo("mini/qwen-mini/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
        let config = json!({"eos_token": "<|im_end|>", "chat_template": template});
        fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
        Self::write(folder, opening, scripts, "<|im_end|>")
    }

    /// `otherwise` is what it says once it has been led off its script.
    fn write(folder: TempDir, opening: &str, scripts: [&str; 2], otherwise: &str) -> Self {
        let codec = Codec::open(folder.path()).unwrap();
        let rules = rules(&spell(&codec, opening), scripts.map(|script| spell(&codec, script)));
        write_weights(folder.path(), &rules, spell(&codec, CUE)[0], spell(&codec, otherwise)[0]);
        Self(folder)
    }

    pub fn serve(&self, flags: &[&str]) -> TestServer {
        TestServer::start(&[&["--model", self.0.path().to_str().unwrap()], flags].concat())
    }
}

/// The end of a turn of K3's that calls one function. Each argument is a key, a type and a value.
pub fn calling(name: &str, arguments: &[[&str; 3]]) -> String {
    let argument = |[key, kind, value]: &[&str; 3]| {
        format!(r#"<|open|>argument key="{key}" type="{kind}"<|sep|>{value}<|close|>argument<|sep|>"#)
    };
    let arguments = String::from_iter(arguments.iter().map(argument));
    format!(
        "<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool=\"{name}\" index=\"1\"<|sep|>{arguments}\
         <|close|>call<|sep|><|close|>tools<|sep|>{END_OF_TURN}"
    )
}

/// The end of K3's reasoning.
pub fn thinking(text: &str) -> String {
    format!("{text}<|close|>think<|sep|><|open|>response<|sep|>")
}

pub fn answering(text: &str) -> String {
    format!("{text}<|close|>response<|sep|>{END_OF_TURN}")
}
