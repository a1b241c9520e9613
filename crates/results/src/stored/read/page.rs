//! Pages of characters and of array elements.

use gateway_core::tokens::count_tokens;

use crate::{
    json::{compact_json, visit_children},
    sample::Sample,
    token_budget::{fits_budget, take_prefix},
};

#[derive(Clone, Copy)]
pub struct PageRequest {
    pub offset: usize,
    pub limit: Option<usize>,
    pub max_tokens: usize,
}

pub struct Page {
    pub data: String,
    /// States which part of the whole `data` is.
    pub status: String,
    pub next_offset: Option<usize>,
}

/// The loaded part of a text, which includes the requested offset.
pub struct TextWindow {
    pub text: String,
    /// The character offset of `text` in the whole.
    pub first_offset: usize,
    /// Of the whole.
    pub char_count: usize,
}

impl TextWindow {
    pub fn from_text(text: String) -> Self {
        Self { first_offset: 0, char_count: text.chars().count(), text }
    }

    pub fn build_page(&self, request: PageRequest) -> Result<Page, String> {
        check_offset(request.offset, self.char_count, "characters")?;
        let text = &self.text[find_char_offset(&self.text, request.offset - self.first_offset)..];
        let end = request.limit.map_or(text.len(), |limit| find_char_offset(text, limit));
        let data = take_prefix(&text[..end], request.max_tokens);
        let end = request.offset + data.chars().count();
        Ok(Page::new(data.into(), "characters", request.offset..end, self.char_count))
    }
}

/// The loaded part of an array, which includes the requested offset.
pub struct ElementWindow {
    pub json: String,
    /// The index of the first element of `json` in the whole.
    pub first_index: usize,
    /// Of the whole.
    pub element_count: usize,
}

impl ElementWindow {
    pub fn from_array(json: &str) -> Self {
        let mut element_count = 0;
        visit_children(json, |_, _| element_count += 1);
        Self { json: json.into(), first_index: 0, element_count }
    }

    pub fn build_page(&self, request: PageRequest) -> Result<Page, String> {
        let PageRequest { offset, limit, max_tokens } = request;
        check_offset(offset, self.element_count, "elements")?;
        // An element takes at least one token.
        let indices = offset..offset.saturating_add(limit.unwrap_or(max_tokens).min(max_tokens));
        let mut candidates = Vec::new();
        let mut index = self.first_index;
        visit_children(&self.json, |_, element| {
            candidates.extend(indices.contains(&index).then_some(element));
            index += 1;
        });
        let mut remaining_tokens = max_tokens;
        let take_element = |element: &&str| {
            let element = compact_json(element);
            // The comma takes a token too.
            let token_count =
                fits_budget(&element, remaining_tokens).then(|| count_tokens(&element))?;
            remaining_tokens = remaining_tokens.checked_sub(token_count + 1)?;
            Some(element)
        };
        let mut elements: Vec<_> = candidates.iter().map_while(take_element).collect();
        let oversized_element = candidates.first().filter(|_| elements.is_empty());
        elements.extend(oversized_element.map(|json| Sample::new(json).abbreviate(max_tokens)));
        let data = format!("[{}]", elements.join(","));
        let mut page =
            Page::new(data, "elements", offset..offset + elements.len(), self.element_count);
        if oversized_element.is_some() {
            page.status += &format!(
                " This element is larger than a page, and is abbreviated. To read it, add /{offset} to `path`."
            );
        }
        Ok(page)
    }
}

impl Page {
    fn new(data: String, unit: &str, range: std::ops::Range<usize>, total_count: usize) -> Self {
        let status = if range.len() == total_count {
            format!("All {total_count} {unit}.")
        } else {
            format!(
                "Partial: {} of {total_count} {unit}, from offset {}.",
                range.len(),
                range.start
            )
        };
        Self { data, status, next_offset: (range.end < total_count).then_some(range.end) }
    }
}

pub fn check_offset(offset: usize, total_count: usize, unit: &str) -> Result<(), String> {
    (offset <= total_count).ok_or_else(|| {
        format!("`offset` {offset} is past the end: there are {total_count} {unit}.")
    })
}

/// Returns the byte offset of the character at `char_offset`, or the length of `text`.
pub fn find_char_offset(text: &str, char_offset: usize) -> usize {
    let mut chars = text.chars();
    if char_offset > 0 {
        chars.nth(char_offset - 1);
    }
    text.len() - chars.as_str().len()
}
