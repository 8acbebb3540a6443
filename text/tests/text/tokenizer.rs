use deltafin_text::{Chat, Codec, OutputParser, Specials, Tokenizer};

use crate::support::{MINI, TEMPLATED, TINY, folder_of, read, repo, spelled};

const _: fn() = || {
    fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(Codec, Tokenizer, Chat, OutputParser)>();
};

#[test]
fn specials_are_ids_only_when_allowed() {
    let tokenizer = TINY.tokenizer();
    assert_eq!(spelled(&TINY, "<|open|>[PAD]<|reserved_token_300|>"), [259, 511, 300]);
    assert_eq!(tokenizer.encode("<|open|>", Specials::AsText).unwrap().len(), 8);
    assert_eq!((tokenizer.vocab_size(), TINY.stop_tokens()), (512, &[258, 257][..]));
    assert_eq!([255, 256, 511, 512].map(|id| tokenizer.is_special(id)), [false, true, true, false]);
    assert_eq!([259, 512, u32::MAX].map(|id| tokenizer.token_bytes(id)), [&b"<|open|>"[..], b"", b""]);

    assert_eq!(spelled(&TEMPLATED, "<|im_end|>"), TEMPLATED.stop_tokens());
    assert!(TEMPLATED.tokenizer().encode("<|im_end|>", Specials::AsText).unwrap().len() > 1);
}

#[test]
fn a_million_spaces_leave_the_text_after_them_alone() {
    let text = format!("{}\nreturn the value", " ".repeat(1_100_000));
    for codec in [&*MINI, &*TEMPLATED] {
        let ids = spelled(codec, &text);
        assert!(codec.tokenizer().decode(&ids) == text);
        assert!(ids.ends_with(&spelled(codec, "return the value")));
    }
}

#[test]
fn k3_cuts_long_runs_and_long_texts() {
    let cut_at = |head: String, tail: &str| {
        assert!(spelled(&MINI, &format!("{head}{tail}")) == [spelled(&MINI, &head), spelled(&MINI, tail)].concat());
    };
    assert_eq!(spelled(&MINI, "return").len(), 1);
    cut_at("é.".repeat(12_499) + "re", "turn");
    cut_at("é\n".repeat(199_999) + "re", "turn");
    assert!(spelled(&MINI, &("é\n".repeat(12_499) + "return")).ends_with(&spelled(&MINI, "return")));
}

#[test]
fn a_verbatim_tokenizer_does_not_normalise() {
    let round_trip = |tokenizer: &Tokenizer| tokenizer.decode(&tokenizer.encode("e\u{301}", Specials::AsText).unwrap());
    assert_eq!(round_trip(TEMPLATED.tokenizer()), "\u{e9}");
    assert_eq!(round_trip(&Tokenizer::open_verbatim(repo("mini/qwen-mini")).unwrap()), "e\u{301}");
}

#[test]
fn saved_truncation_does_not_cut_a_prompt() {
    let mut description: serde_json::Value = serde_json::from_str(&read("mini/qwen-mini/tokenizer.json")).unwrap();
    description["truncation"] = serde_json::json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let codec = Codec::open(folder_of(&[("tokenizer.json", &description.to_string())])).unwrap();
    assert_eq!(spelled(&codec, "one two three four"), spelled(&TEMPLATED, "one two three four"));
}

#[test]
fn a_limit_cuts_the_work_short_and_changes_no_text_below_it() {
    let tokenizer = Tokenizer::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../mini/k3-mini")).unwrap();
    let text = "    return self.value  # é\n".repeat(20_000);
    let all = tokenizer.encode(&text, Specials::Allowed).unwrap();
    let up_to = |limit| tokenizer.encode_up_to(&text, Specials::Allowed, limit).unwrap();
    assert!(up_to(all.len() + 500) == all && text.len() / 2 > all.len() + 500);
    assert!((100..all.len() / 20).contains(&up_to(100).len()));
}

#[test]
fn a_long_text_that_is_encoded_in_pieces_has_the_ids_of_the_whole() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../mini/qwen-mini");
    let ours = deltafin_text::Tokenizer::open(&folder).unwrap();
    let whole = tokenizers::Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
    let words =
        ["def", " ", "  ", "\n", "\r\n", "\t", "it's", "12345", "é", "e\u{301}", "漢字", "，", "_", "!\n", "self."];
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..8 {
        let text = String::from_iter((0..40_000).map(|_| random.choice(words).unwrap()));
        let ids = ours.encode(&text, deltafin_text::Specials::AsText).unwrap();
        assert!(ids == whole.encode_fast(text, false).unwrap().get_ids());
    }
}
