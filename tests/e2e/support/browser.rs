//! A minimal browser for sign-in flows: cookies, redirects and forms.

use std::collections::BTreeMap;

use gateway_base::{generate_random_hex, time::get_unix_time_ms};
use http::Method;
use url::Url;

use super::HTTP_CLIENT;

/// The cookie jar. All loopback servers share it, as in a real browser.
#[derive(Clone, Default)]
pub struct Browser(pub BTreeMap<String, String>);

pub struct Page {
    pub url: Url,
    pub status: u16,
    pub text: String,
}

impl Page {
    pub fn get_query_param(&self, name: &str) -> String {
        let pair = self.url.query_pairs().find(|(key, _)| key == name);
        pair.unwrap_or_else(|| panic!("no {name} in {}: {}", self.url, self.text)).1.into()
    }

    pub fn get_form_token(&self) -> String {
        let field = self.text.split_once("name=\"form_token\"").map(|(_, rest)| rest);
        field.and_then(|tag| get_attribute(tag, "value")).unwrap_or_else(|| panic!("{}", self.text))
    }

    /// Returns the first link whose URL contains `part`.
    pub fn find_link(&self, part: &str) -> String {
        let mut links = self.text.split("<a ").filter_map(|tag| get_attribute(tag, "href"));
        let link =
            links.find(|link| link.contains(part)).unwrap_or_else(|| panic!("{}", self.text));
        self.url.join(&link).unwrap().into()
    }
}

fn get_attribute(tag: &str, name: &str) -> Option<String> {
    let value = tag.split('>').next()?.split_once(&format!("{name}=\""))?.1.split('"').next()?;
    Some(value.replace("&amp;", "&"))
}

impl Browser {
    pub async fn get(&mut self, url: &str) -> Page {
        self.send_with_redirects(Method::GET, url.parse().unwrap(), String::new()).await
    }

    /// Adds a new `form_token`, as on a freshly loaded page, unless `fields` has one.
    pub async fn post(&mut self, url: &str, fields: &[(&str, &str)]) -> Page {
        let new_token = format!("{}-{}", get_unix_time_ms(), generate_random_hex::<16>());
        let mut fields = fields.to_vec();
        if fields.iter().all(|(name, _)| *name != "form_token") {
            fields.push(("form_token", &new_token));
        }
        let body =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        self.send_with_redirects(Method::POST, url.parse().unwrap(), body).await
    }

    /// Submits the first form of `page`, with its hidden fields and `fields`.
    pub async fn submit_form(&mut self, page: &Page, fields: &[(&str, &str)]) -> Page {
        let form =
            page.text.split("<form ").nth(1).unwrap_or_else(|| panic!("no form: {}", page.text));
        let hidden = form.split("<input ").filter(|tag| tag.starts_with("type=\"hidden\""));
        let hidden: Vec<_> = hidden
            .filter_map(|tag| get_attribute(tag, "name").zip(get_attribute(tag, "value")))
            .collect();
        let all_fields: Vec<_> = hidden
            .iter()
            .map(|(name, value)| (&**name, &**value))
            .chain(fields.iter().copied())
            .collect();
        self.post(
            page.url.join(&get_attribute(form, "action").unwrap()).unwrap().as_str(),
            &all_fields,
        )
        .await
    }

    /// Follows redirects, but does not request a URL whose path is `/unvisited`.
    async fn send_with_redirects(
        &mut self,
        mut method: Method,
        mut url: Url,
        mut body: String,
    ) -> Page {
        while url.path() != "/unvisited" {
            let cookies: Vec<_> =
                self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
            let request = HTTP_CLIENT
                .request(method, url.clone())
                .header("cookie", cookies.join("; "))
                .header("accept", "text/html");
            let response = request
                .header("content-type", "application/x-www-form-urlencoded")
                .body(body)
                .send()
                .await
                .unwrap();
            for cookie in response.headers().get_all("set-cookie") {
                let (name, value) =
                    cookie.to_str().unwrap().split(';').next().unwrap().split_once('=').unwrap();
                self.0.insert(name.into(), value.into());
            }
            self.0.retain(|_, value| !value.is_empty());
            let Some(location) = response.headers().get("location") else {
                return Page {
                    url,
                    status: response.status().as_u16(),
                    text: response.text().await.unwrap(),
                };
            };
            (method, url, body) =
                (Method::GET, url.join(location.to_str().unwrap()).unwrap(), String::new());
        }
        Page { url, status: 0, text: String::new() }
    }
}
