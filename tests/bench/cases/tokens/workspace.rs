//! The data of the tasks, and the servers that work on it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use axum::{Router, response::Html, routing::get};
use parking_lot::Mutex;
use rand::prelude::*;
use serde::Serialize;
use serde_json::json;
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

/// The first release. Its history and its manual are the data of three tasks.
const DATA_REVISION: &str = "ff3818d";
const ORDER_COUNT: usize = 5_000;
const ORDERS_PER_DAY: usize = 16;
const FORM_PAGE: &str = "<!doctype html><title>Contact</title><h1>Contact us</h1><form method=post>\
    <p><label>Name <input name=name></label><p><label>Email <input name=email></label>\
    <p><label>Message <textarea name=message></textarea></label><p><button>Send</button></form>";

#[derive(Serialize)]
pub struct Order {
    pub id: usize,
    pub ordered_on: String,
    pub customer: String,
    pub region: &'static str,
    pub product: &'static str,
    pub quantity: u64,
    pub total_cents: u64,
}

pub struct Workspace {
    directory: TempDir,
    postgres_url: String,
    pub orders: Vec<Order>,
    /// Serves `/manual` and `/contact` on loopback.
    pub site_url: String,
    /// The body of the last form that was posted to `/contact`.
    pub submitted_form: Arc<Mutex<String>>,
}

impl Workspace {
    pub async fn create(postgres_url: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let repository = directory.path().join("repo");
        run_git(
            directory.path(),
            &["clone", "--quiet", "--no-checkout", source.to_str().unwrap(), "repo"],
        );
        run_git(&repository, &["checkout", "--quiet", DATA_REVISION]);

        let orders = generate_orders();
        let mut csv_writer = csv::Writer::from_path(directory.path().join("orders.csv")).unwrap();
        orders.iter().for_each(|order| csv_writer.serialize(order).unwrap());
        csv_writer.flush().unwrap();
        insert_orders(postgres_url, &orders).await;

        let submitted_form = Arc::<Mutex<String>>::default();
        let site_url = start_site(render_manual(&repository), submitted_form.clone()).await;
        Self { directory, postgres_url: postgres_url.into(), orders, site_url, submitted_form }
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Empties `output`, in which the servers write.
    pub fn clear_outputs(&self) {
        let _ = fs::remove_dir_all(self.resolve_path("output"));
        fs::create_dir(self.resolve_path("output")).unwrap();
        self.submitted_form.lock().clear();
    }

    pub async fn drop_table(&self) {
        let mut connection = PgConnection::connect(&self.postgres_url).await.unwrap();
        sqlx::query("DROP TABLE orders").execute(&mut connection).await.unwrap();
    }

    pub fn build_config(&self) -> String {
        let mut playwright_args = vec!["-y", "@playwright/mcp@0.0.83", "--headless", "--isolated"];
        playwright_args.extend(["--browser", "chromium", "--executable-path", "/usr/bin/chromium"]);
        // Chromium's own sandbox refuses root.
        playwright_args.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let root = self.directory.path();
        let output = self.resolve_path("output");
        let postgres_url = &self.postgres_url;
        // The sandbox would need different settings for the baseline, and affects no count.
        format!(
            r#"sandbox = false
search.embeddings = true
connect_timeout_ms = 600_000
tool_call_timeout_ms = 600_000
[servers.git]
command = "uvx"
args = ["mcp-server-git==2026.10.19"]
[servers.files]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-filesystem@2026.7.10", {root:?}]
[servers.memory]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-memory@2026.8.31"]
env.MEMORY_FILE_PATH = "${{instance_dir}}/memory.jsonl"
[servers.browser]
command = "npx"
args = {}
cwd = {output:?}
[servers.postgres]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-postgres@0.6.2", {postgres_url:?}]
[servers.excel]
command = "uvx"
args = ["excel-mcp-server==2.2.2", "stdio"]
[servers.duckdb]
command = "uvx"
args = ["--with", "mcp<2", "mcp-server-duckdb==1.1.0", "--db-path", "${{instance_dir}}/data.duckdb"]
[groups.team]
allow = ["*"]
"#,
            json!(playwright_args)
        )
    }
}

pub fn run_git(directory: &Path, arguments: &[&str]) -> String {
    let output = Command::new("git").current_dir(directory).args(arguments).output().unwrap();
    assert!(
        output.status.success(),
        "git {arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn generate_orders() -> Vec<Order> {
    let mut rng = StdRng::seed_from_u64(1);
    let first_day_ms = 1_767_225_600_000;
    let generate_order = |index: usize| {
        let day_ms = first_day_ms + (index / ORDERS_PER_DAY) as i64 * 86_400_000;
        let quantity = rng.random_range(1..10);
        Order {
            id: index + 1,
            ordered_on: gateway_base::time::format_rfc3339(day_ms)[..10].into(),
            customer: format!("Customer {}", rng.random_range(1..400)),
            region: ["North", "South", "East", "West", "Central"].choose(&mut rng).unwrap(),
            product: ["Desk", "Chair", "Lamp", "Shelf", "Monitor arm"].choose(&mut rng).unwrap(),
            quantity,
            total_cents: quantity * rng.random_range(1_000..30_000),
        }
    };
    (0..ORDER_COUNT).map(generate_order).collect()
}

async fn insert_orders(postgres_url: &str, orders: &[Order]) {
    let mut connection = PgConnection::connect(postgres_url).await.unwrap();
    let create_table = "CREATE TABLE orders (id integer PRIMARY KEY, ordered_on text, customer text, \
        region text, product text, quantity integer, total_cents integer)";
    sqlx::query(create_table).execute(&mut connection).await.expect("the database has no `orders`");
    let insert =
        "INSERT INTO orders SELECT * FROM json_populate_recordset(NULL::orders, $1::text::json)";
    sqlx::query(insert).bind(json!(orders).to_string()).execute(&mut connection).await.unwrap();
}

/// Returns the whole manual as one page, with a paragraph for each line.
fn render_manual(repository: &Path) -> String {
    let mut page = String::from("<!doctype html><meta charset=utf-8><title>Manual</title>");
    for path in run_git(repository, &["ls-files", "README.md", "LICENSE", "docs/*.md"]).lines() {
        let text = fs::read_to_string(repository.join(path)).unwrap();
        for line in text.lines().filter(|line| !line.is_empty()) {
            page += &format!("<p>{}</p>\n", line.replace('&', "&amp;").replace('<', "&lt;"));
        }
    }
    eprintln!("The long page has {} bytes.", page.len());
    page
}

async fn start_site(manual: String, submitted_form: Arc<Mutex<String>>) -> String {
    let receive_form = async move |body: String| {
        *submitted_form.lock() = body;
        Html("<!doctype html><title>Sent</title><h1>Thank you</h1>")
    };
    let router = Router::new()
        .route("/manual", get(Html(manual)))
        .route("/contact", get(Html(FORM_PAGE)).post(receive_form));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}
