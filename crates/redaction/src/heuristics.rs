//! Classifies one name and one value: whether the name denotes a credential, and whether the value
//! looks like one.

use std::path::Path;

const SECRET_WORDS: &str =
    "PASS PAT PW PWD AUTH AUTHORIZATION AUTHENTICATION BEARER DSN JWT SAS SIG SIGNATURE HEADERS";
const SECRET_SUBSTRINGS: &str = "TOKEN SECRET PASSW PASSPHRASE CREDENTIAL COOKIE";
/// As the last word, these describe a credential and do not hold it: `TOKEN_FILE`, `AUTH_MODE`.
const ATTRIBUTE_WORDS: &str = "FILE PATH DIR MODE TYPE METHOD NAME URL URI ENDPOINT HOST PORT \
    DOMAIN PREFIX PROVIDER SCHEME ENV VAR USER USERNAME EMAIL SCOPE SCOPES ISSUER AUDIENCE REGION \
    REALM STRATEGY STORE STORAGE";
const PASSWORD_WORDS: &str = "PASSWORD PASSWD PASSPHRASE PASS PWD";
const PATH_WORDS: &str = "FILE PATH DIR";
/// As the first word, these name a switch: `--no-auth`, `USE_TOKEN`.
const FLAG_WORDS: &str = "NO DISABLE ENABLE USE SKIP REQUIRE ALLOW";
/// Before `KEY`, these name a key that is not a credential.
const PUBLIC_KEY_WORDS: &str = "PUBLIC SORT PARTITION PROJECT SPACE ISSUE CACHE";
/// As the last word, these name a value that may look random and is public.
const IDENTIFIER_WORDS: &str = "ID IDS UUID REF SHA SHA256 COMMIT REVISION DIGEST CHECKSUM VERSION \
    TENANT PROJECT WORKSPACE ORG ORGANIZATION ACCOUNT DATABASE BUCKET MODEL ADDRESS TOOL TOOLS";
/// Values that select a behavior: `--auth none`.
const KEYWORD_VALUES: &str = "none null true false auto default enabled disabled required optional \
    latest stable oauth oauth2 bearer basic token apikey api-key api_key header authorization browser \
    interactive anonymous environment envvar keychain keyring client_credentials service_account";
const AUTHORIZATION_SCHEMES: &str = "Bearer Basic Token App ApiKey Api-Key Key Bot SSWS";
const TOKEN_PREFIXES: &str = "sk- sk_ rk_live_ rk_test_ ghp_ gho_ ghu_ ghs_ github_pat_ glpat- \
    glsa_ xoxb- xoxp- xoxc- xoxd- xapp- ntn_ eyJ AKIA AIza ya29. ATATT tvly- pplx- sbp_ napi_ \
    lin_api_ figd_ sntrys_ sntryu_ shpat_ dop_v1_ apify_api_ PMAK-";
const PATH_PREFIXES: &str = "./ ../ ~/ /etc/ /run/ /var/ /opt/ /tmp/ /home/ /Users/";

/// Shorter values, such as `1` or `true`, also occur in ordinary text.
pub(crate) const MIN_SECRET_BYTES: usize = 6;
const MIN_PREFIXED_TOKEN_BYTES: usize = 17;
const MIN_RANDOM_TOKEN_BYTES: usize = 20;

fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|entry| entry.eq_ignore_ascii_case(word))
}

/// The upper-case words of the name of a variable, header, option or parameter.
pub(crate) struct SettingName(Vec<String>);

impl SettingName {
    /// Splits at punctuation and at camel case.
    pub fn parse(name: &str) -> Self {
        let mut separated = String::new();
        for character in name.chars() {
            if character.is_ascii_uppercase() && separated.ends_with(char::is_lowercase) {
                separated.push('_');
            }
            separated.push(character);
        }
        let words = separated.split(|character: char| !character.is_ascii_alphanumeric());
        Self(words.filter(|word| !word.is_empty()).map(str::to_ascii_uppercase).collect())
    }

    pub fn has_word(&self, list: &str) -> bool {
        self.0.iter().any(|word| is_listed(list, word))
    }

    fn ends_with(&self, list: &str) -> bool {
        self.0.last().is_some_and(|word| is_listed(list, word))
    }

    fn has_word_pair(&self, first_list: &str, second: &str) -> bool {
        self.0.windows(2).any(|pair| is_listed(first_list, &pair[0]) && pair[1] == second)
    }

    pub fn is_flag(&self) -> bool {
        self.0.first().is_some_and(|word| is_listed(FLAG_WORDS, word))
    }

    pub fn is_secret_name(&self) -> bool {
        // A webhook's URL is its credential.
        if self.ends_with("WEBHOOK") || self.has_word_pair("WEBHOOK", "URL") {
            return true;
        }
        let is_public = self.has_word_pair(PUBLIC_KEY_WORDS, "KEY")
            || self.has_word_pair("CLIENT TENANT", "ID");
        let is_excluded = self.is_flag() || is_public || self.ends_with(ATTRIBUTE_WORDS);
        !is_excluded && self.0.iter().any(|word| is_secret_word(word))
    }

    /// Whether `value` is a credential under this name. The name of a positional argument is empty.
    pub fn has_secret_value(&self, value: &str) -> bool {
        if self.is_secret_name() {
            return !self.has_public_value(value);
        }
        if is_uuid(value) {
            // Under any descriptive name, a UUID is an identifier.
            return self.0.iter().all(|word| word.len() == 1);
        }
        let is_public = self.ends_with(IDENTIFIER_WORDS) || self.has_word("PUBLIC");
        is_random_token(value) && !is_public
    }

    /// Like [`Self::has_secret_value`], but no other word of the name cancels a secret word, and
    /// only a well-known directory makes `value` a path.
    pub fn has_possible_secret_value(&self, value: &str) -> bool {
        if self.ends_with(PASSWORD_WORDS) {
            return true;
        }
        let is_path = has_path_prefix(value) || (self.ends_with(PATH_WORDS) && value.contains('/'));
        self.0.iter().any(|word| is_secret_word(word)) && !is_path && !self.has_setting_value(value)
    }

    fn has_public_value(&self, value: &str) -> bool {
        value.is_empty()
            || self.has_path_value(value)
            || (!self.ends_with(PASSWORD_WORDS) && self.has_setting_value(value))
    }

    /// Whether `value` is a keyword, a quantity or the name of a header.
    fn has_setting_value(&self, value: &str) -> bool {
        let is_quantity = value.parse::<u32>().is_ok() && !self.ends_with("KEY TOKEN SECRET");
        let is_header_name = self.ends_with("HEADER")
            && value.to_ascii_lowercase().starts_with("x-")
            && !value.contains([':', '=']);
        value.len() < MIN_SECRET_BYTES
            || is_quantity
            || is_header_name
            || is_listed(KEYWORD_VALUES, value)
    }

    /// A base64 key can also start with a slash, so that alone does not make a path.
    fn has_path_value(&self, value: &str) -> bool {
        let is_file = Path::new(value).extension().is_some() || self.ends_with("CREDENTIALS");
        has_path_prefix(value) || (value.starts_with('/') && is_file)
    }
}

fn has_path_prefix(value: &str) -> bool {
    let has_drive_letter = value.get(1..3) == Some(r":\");
    has_drive_letter || PATH_PREFIXES.split(' ').any(|prefix| value.starts_with(prefix))
}

fn is_secret_word(word: &str) -> bool {
    let has_substring = SECRET_SUBSTRINGS.split(' ').any(|substring| word.contains(substring));
    is_listed(SECRET_WORDS, word)
        || word.trim_end_matches('S').ends_with("KEY")
        || (has_substring && !word.starts_with("TOKENIZ"))
}

/// Returns `value` without a leading authorization scheme, such as `Bearer`.
pub fn strip_scheme(value: &str) -> &str {
    match value.split_once(' ') {
        Some((scheme, rest)) if is_listed(AUTHORIZATION_SCHEMES, scheme) => rest.trim_start(),
        _ => value,
    }
}

/// Whether `secret` was generated, so that no identifier contains it by coincidence.
pub(crate) fn is_generated_token(secret: &str) -> bool {
    // Base64 has slashes, and signed tokens have dots.
    has_token_prefix(secret) || is_uuid(secret) || is_random_token(&secret.replace(['/', '.'], ""))
}

/// Whether `word` has the prefix of a well-known issuer's tokens.
pub(crate) fn has_token_prefix(word: &str) -> bool {
    // A package name such as `sk-learn-mcp-server` has neither a digit nor an upper-case letter.
    word.len() >= MIN_PREFIXED_TOKEN_BYTES
        && word.contains(|character: char| matches!(character, '0'..='9' | 'A'..='Z'))
        && TOKEN_PREFIXES.split(' ').any(|prefix| word.starts_with(prefix))
}

/// Generated text changes between digits, lower case and upper case more often than names do.
pub(crate) fn is_random_token(value: &str) -> bool {
    let is_class_change = |pair: &&[u8]| {
        matches!(
            pair,
            [b'0'..=b'9', b'a'..=b'z' | b'A'..=b'Z']
                | [b'a'..=b'z' | b'A'..=b'Z', b'0'..=b'9']
                | [b'a'..=b'z', b'A'..=b'Z']
        )
    };
    let bytes = value.trim_end_matches('=').as_bytes();
    bytes.len() >= MIN_RANDOM_TOKEN_BYTES
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-+".contains(byte))
        && bytes.iter().any(u8::is_ascii_digit)
        && bytes.windows(2).filter(is_class_change).count() * 5 >= bytes.len()
}

pub(crate) fn is_uuid(value: &str) -> bool {
    value.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && value.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}
