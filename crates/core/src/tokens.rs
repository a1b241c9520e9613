//! Counts tokens with cl100k_base. The tokenizer is loaded on first use.

/// Encoding is quadratic in the length of a run of one character class, so longer runs are split.
const MAX_RUN_BYTES: usize = 1024;

pub fn count_tokens(text: &str) -> usize {
    let tokenizer = tiktoken_rs::cl100k_base_singleton();
    let mut token_count = 0;
    let mut chunk_start = 0;
    let mut run_start = 0;
    let mut run_class = [false; 3];
    for (offset, character) in text.char_indices() {
        let class = [character.is_alphabetic(), character.is_whitespace(), character.is_numeric()];
        if class != run_class {
            run_class = class;
            run_start = offset;
        } else if offset - run_start >= MAX_RUN_BYTES {
            token_count += tokenizer.encode_ordinary(&text[chunk_start..offset]).len();
            chunk_start = offset;
            run_start = offset;
        }
    }
    token_count + tokenizer.encode_ordinary(&text[chunk_start..]).len()
}
