//! Keys that one user creates for another.

use serde_json::json;

use crate::{
    credentials::build_per_user_token_table,
    oauth::{OAuthClient, get_access_token},
    oidc::OidcProvider,
    support::*,
};

const GROUPS: &str = "
[groups.staff]
allow = ['*']
oidc_emails = ['*@example.com']
[groups.admins]
admin = true
";

/// Ada has connected `forge`, whose instance is running, and `member` is a browser of an admin.
struct Setup {
    environment: TestEnvironment,
    gateway: Gateway,
    ada_key: String,
    member: Browser,
}

impl Setup {
    async fn start(config: &str) -> Self {
        let environment = TestEnvironment::new(&format!(
            "{config}{GROUPS}{}",
            build_per_user_token_table("forge", "")
        ))
        .await;
        let gateway = environment.start_gateway();
        let ada_key =
            environment.run_checked_command(&["key", "create", "ada", "--group", "staff"]);
        let member_key =
            environment.run_checked_command(&["key", "create", "max", "--group", "admins"]);
        let member = Browser::sign_in_with_key(&gateway, &member_key).await;
        let setup = Self { environment, gateway, ada_key, member };
        setup.connect(&setup.ada_key, "original").await;
        assert_eq!(setup.read_token(&setup.ada_key).await.unwrap(), "v1:original");
        setup
    }

    async fn connect(&self, key: &str, secret: &str) {
        let mut browser = Browser::sign_in_with_key(&self.gateway, key).await;
        let page = browser
            .post(&self.gateway.build_url("/connect/forge"), &[("secret.TOKEN", secret)])
            .await;
        assert_contains(page.text, "is connected");
    }

    /// The token that `forge` runs with, or the call's error.
    async fn read_token(&self, key: &str) -> Result<String, String> {
        let client = self.gateway.connect_with_key(key).await;
        let arguments = json!({ "name": "mcp__forge__whoami", "arguments": {}, "sync": true });
        let result = client.call_tool("mcp__router__call_tool", arguments).await;
        if result["isError"] == true {
            return Err(get_result_text(&result).into());
        }
        let identity: serde_json::Value = serde_json::from_str(get_result_text(&result)).unwrap();
        Ok(identity["env"]["API_TOKEN"].as_str().unwrap().into())
    }

    async fn assert_locked(&self, key: &str) {
        let error = self.read_token(key).await.unwrap_err();
        assert_contains(&error, "another person made");
        assert_contains(error, "/connect/forge");
        let client = self.gateway.connect_with_key(key).await;
        assert_eq!(client.with_path("/servers/forge/mcp").list_tool_names().await, ["connect"]);
    }

    async fn create_key(&self, browser: &Browser, path: &str, user: &str) -> String {
        let fields = [("act", "create"), ("user", user)];
        let page = browser.clone().post(&self.gateway.build_url(path), &fields).await;
        let start = page.text.find("gw_").unwrap_or_else(|| panic!("{}", page.text));
        page.text[start..].split('<').next().unwrap().into()
    }

    async fn confirm_key(&self, browser: &Browser, key: &str) -> u16 {
        let fields = [("act", "confirm"), ("id", key.split('_').nth(1).unwrap())];
        browser.clone().post(&self.gateway.build_url("/account"), &fields).await.status
    }

    async fn wait_until_unlocked(&self, key: &str) {
        wait_until_all_replicas("the key was confirmed", async || {
            self.read_token(key).await.is_ok()
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_admin_user_makes_that_users_keys() {
    let setup = Setup::start("").await;
    let url = setup.gateway.build_url("/admin/users");
    let mut member = setup.member.clone();
    for name in ["admin", "ADMIN", " admin "] {
        let page = member.post(&url, &[("act", "create"), ("user", name)]).await;
        assert_contains(page.text, "only the user admin");
    }
    for action in ["disable", "enable", "set-groups"] {
        let fields = [("act", action), ("user", "admin"), ("groups", "staff")];
        assert_eq!(member.post(&url, &fields).await.status, 400);
    }
    let admin = Browser::sign_in_with_key(&setup.gateway, &setup.gateway.key).await;
    setup.connect(&setup.gateway.key, "of admin").await;
    let key = setup.create_key(&admin, "/admin/users", "admin").await;
    assert_eq!(setup.read_token(&key).await.unwrap(), "v1:of admin");
    // The admin user is another person too.
    setup.assert_locked(&setup.create_key(&admin, "/admin/users", "ada").await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_derives_from_an_unconfirmed_key_opens_an_earlier_credential() {
    let setup = Setup::start("").await;
    let gateway = &setup.gateway;
    setup.environment.run_checked_command(&["user", "set-groups", "ada", "staff", "admins"]);
    let key = setup.create_key(&setup.member, "/admin/users", "ada").await;
    let mut browser = Browser::sign_in_with_key(gateway, &key).await;
    let child_key = setup.create_key(&browser, "/account", "").await;
    let sibling_key = setup.create_key(&browser, "/admin/users", "ada").await;
    let tokens = OAuthClient::new(gateway).await.obtain_tokens(&mut browser, &[]).await;
    for derived in [&key, &child_key, &sibling_key, get_access_token(&tokens)] {
        assert_contains(setup.read_token(derived).await.unwrap_err(), "another person made");
    }
    setup.assert_locked(&key).await;

    let search = gateway.build_url("/admin/search?query=say+text+back&server=forge");
    for mut admin in [browser.clone(), setup.member.clone()] {
        for user in ["", "ada"] {
            let page = admin.get(&format!("{search}&user={user}")).await;
            assert_eq!(page.status, 200);
            assert!(!page.text.contains("mcp__forge__echo"), "{}", page.text);
        }
    }
    let run = [("tool", "mcp__forge__whoami"), ("arguments", "{}")];
    assert_contains(
        browser.post(&gateway.build_url("/admin/search"), &run).await.text,
        "another person made",
    );
    let disconnect = [("disconnect", "yes")];
    assert_eq!(browser.post(&gateway.build_url("/connect/forge"), &disconnect).await.status, 403);

    let mut owner = Browser::sign_in_with_key(gateway, &setup.ada_key).await;
    assert_contains(owner.get(&search).await.text, "mcp__forge__echo");
    assert_eq!(setup.read_token(&setup.ada_key).await.unwrap(), "v1:original");
    let command_line_key = setup.environment.run_checked_command(&["key", "create", "ada"]);
    assert_eq!(setup.read_token(&command_line_key).await.unwrap(), "v1:original");

    setup.connect(&key, "entered again").await;
    for derived in [&key, &child_key, &setup.ada_key] {
        assert_eq!(setup.read_token(derived).await.unwrap(), "v1:entered again");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_key_confirms_only_what_it_opens_itself() {
    let setup = Setup::start("").await;
    let first_key = setup.create_key(&setup.member, "/admin/users", "ada").await;
    let first = Browser::sign_in_with_key(&setup.gateway, &first_key).await;
    let second_key = setup.create_key(&setup.member, "/admin/users", "ada").await;
    let second = Browser::sign_in_with_key(&setup.gateway, &second_key).await;
    let child_key = setup.create_key(&second, "/account", "").await;
    for browser in [&setup.member, &first, &second] {
        assert_eq!(setup.confirm_key(browser, &first_key).await, 400);
    }
    assert_eq!(setup.confirm_key(&first, &second_key).await, 200);
    // Signing in reloads the keys.
    let mut owner = Browser::sign_in_with_key(&setup.gateway, &setup.ada_key).await;
    setup.assert_locked(&second_key).await;

    assert_contains(
        owner.get(&setup.gateway.build_url("/account")).await.text,
        r#"value="confirm""#,
    );
    assert_eq!(setup.confirm_key(&owner, &second_key).await, 200);
    setup.wait_until_unlocked(&second_key).await;
    assert_eq!(setup.read_token(&child_key).await.unwrap(), "v1:original");
    setup.assert_locked(&first_key).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_owner_confirms_a_key_after_signing_in_by_oidc() {
    let provider = OidcProvider::start().await;
    let setup = Setup::start(&provider.to_config()).await;
    setup.environment.run_checked_command(&["user", "link", "ada", "ada"]);
    let key = setup.create_key(&setup.member, "/admin/users", "ada").await;
    let (owner, _) = provider.sign_in(&setup.gateway, json!({})).await;
    setup.assert_locked(&key).await;
    assert_eq!(setup.confirm_key(&owner, &key).await, 200);
    setup.wait_until_unlocked(&key).await;
}
