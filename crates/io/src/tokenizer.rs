//! Hugging Face tokenizers, with offsets as JavaScript counts them.

use shardline_core::{Result, error};

pub struct Tokenizer(tokenizers::Tokenizer);

/// The tokens of several texts, one text after another.
#[derive(Default)]
pub struct Encoded {
    /// The number of tokens of each text.
    pub counts: Vec<i32>,
    pub ids: Vec<i32>,
    /// Where each token starts and ends in its text, in UTF-16 code units. Both are 0 for one that the tokenizer adds.
    pub starts: Vec<i32>,
    pub ends: Vec<i32>,
}

impl Tokenizer {
    /// Reads the content of a `tokenizer.json`, without the truncation and padding that it may ask for.
    pub fn parse(json: &str, path: &str) -> Result<Self> {
        let invalid = |cause| error!(Format, "{path} is not a valid tokenizer: {cause}");
        // The crate panics on some malformed files.
        let parsed = std::panic::catch_unwind(|| json.parse::<tokenizers::Tokenizer>());
        let mut tokenizer = parsed.unwrap_or_else(|_| Err("its parts do not fit together".into())).map_err(invalid)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self(tokenizer))
    }

    pub fn encode(&self, texts: &[String], add_special_tokens: bool) -> Result<Encoded> {
        let inputs: Vec<&str> = texts.iter().map(String::as_str).collect();
        let encodings = self.0.encode_batch(inputs, add_special_tokens);
        let encodings = encodings.map_err(|cause| error!(Format, "the tokenizer cannot encode the text: {cause}"))?;
        let mut encoded = Encoded::default();
        for (text, encoding) in texts.iter().zip(&encodings) {
            let units = (!text.is_ascii()).then(|| utf16_offsets(text));
            let offset = |byte: usize| units.as_ref().map_or(byte as i32, |units| units[byte.min(text.len())]);
            encoded.counts.push(encoding.len() as i32);
            encoded.ids.extend(encoding.get_ids().iter().map(|&id| id as i32));
            encoded.starts.extend(encoding.get_offsets().iter().map(|&(start, _)| offset(start)));
            encoded.ends.extend(encoding.get_offsets().iter().map(|&(_, end)| offset(end)));
        }
        Ok(encoded)
    }

    /// Ids that the tokenizer lacks give no text, as in transformers: many models pad their vocabulary.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        let text = self.0.decode(ids, skip_special_tokens);
        text.map_err(|cause| error!(Format, "the tokenizer cannot decode the tokens: {cause}"))
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    pub fn token_of(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    pub fn vocabulary_size(&self) -> usize {
        self.0.get_vocab_size(true)
    }

    pub fn special_tokens(&self) -> Vec<String> {
        let added = self.0.get_added_tokens_decoder().into_values();
        added.filter(|token| token.special).map(|token| token.content).collect()
    }
}

/// For each byte offset into `text`, its end included, the same offset in UTF-16 code units.
fn utf16_offsets(text: &str) -> Vec<i32> {
    let mut offsets = Vec::with_capacity(text.len() + 1);
    let mut units = 0;
    for character in text.chars() {
        offsets.extend(std::iter::repeat_n(units, character.len_utf8()));
        units += character.len_utf16() as i32;
    }
    offsets.push(units);
    offsets
}
