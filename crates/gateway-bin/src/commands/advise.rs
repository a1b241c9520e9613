//! `gateway advise` and `gateway add`

use std::process::ExitCode;

use anyhow::{Error, ensure};
use gateway_advisor::servers::RecommendationRequest;

use super::{
    CommandResult, import,
    output::{print_line, print_table},
    with_gateway,
};
use crate::config::{ConfigAppender, ConfigSource, LoadScope, STARTER_CONFIG, is_server_name};

#[derive(clap::Args)]
pub struct AdviseArgs {
    /// The task, in words
    #[arg(required = true)]
    query: Vec<String>,
    /// Only servers of this category; may be repeated
    #[arg(long = "category")]
    categories: Vec<String>,
    /// Only servers with this tag; may be repeated
    #[arg(long = "tag")]
    tags: Vec<String>,
    /// How many servers to show
    #[arg(long, default_value_t = 5)]
    limit: usize,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct AddArgs {
    /// The server's name as `gateway advise` shows it, or its package or repository
    name: String,
    /// Its name in the config
    #[arg(long = "as", value_name = "NAME")]
    alias: Option<String>,
    /// The exact version of its package
    #[arg(long, value_name = "VERSION")]
    pin: Option<String>,
    /// Print the new table, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run_advise_command(source: &ConfigSource, args: AdviseArgs) -> CommandResult {
    with_gateway(source, LoadScope::WithoutServers, async |gateway, _| {
        let finder = gateway.advisor.get_server_finder();
        let request = RecommendationRequest {
            text: args.query.join(" "),
            categories: args.categories,
            tags: args.tags,
        };
        let mut advice = finder.recommend_servers(&request).await.map_err(Error::msg)?;
        if !advice.incomplete_reasons.is_empty() {
            eprintln!("Indexing the servers. This is stored, so it is needed once…");
            finder.wait_until_indexed(&advice).await;
            advice = finder.recommend_servers(&request).await.map_err(Error::msg)?;
        }
        if args.json {
            print_line(advice.to_json(args.limit))?;
            return Ok(ExitCode::SUCCESS);
        }
        for (provider, reason) in advice.provider_errors.iter().chain(&advice.incomplete_reasons) {
            eprintln!("warning: {provider}: {reason}");
        }
        if advice.servers.is_empty() {
            print_line("No server fits.")?;
            return Ok(ExitCode::SUCCESS);
        }
        let rows = advice.servers.iter().take(args.limit).map(|recommendation| {
            [
                recommendation.server.name.clone(),
                format!("{:.2}", recommendation.score),
                recommendation.providers.join(","),
                format!("{:.100}", recommendation.server.description),
            ]
        });
        print_table(["SERVER", "SCORE", "FROM", "DESCRIPTION"], rows)?;
        eprintln!("\nAdd one with `gateway add SERVER`.");
        Ok(ExitCode::SUCCESS)
    })
    .await
}

pub async fn run_add_command(source: &ConfigSource, args: AddArgs) -> CommandResult {
    ensure!(
        args.alias.as_deref().is_none_or(is_server_name),
        "--as takes 1 to 32 letters, digits, `_` and `-`"
    );
    // The file may not exist yet.
    let mut existing_source = source.clone();
    existing_source.file.take_if(|file| !file.exists());
    with_gateway(&existing_source, LoadScope::WithoutServers, async |gateway, _| {
        let server = gateway
            .advisor
            .get_server_finder()
            .find_server(&args.name, None)
            .await
            .map_err(Error::msg)?;
        let entry = server
            .build_config_entry(args.alias.as_deref(), args.pin.as_deref())
            .map_err(Error::msg)?;
        // A new file starts as the starter config, so that the starter servers stay configured.
        let mut appender = ConfigAppender::open(source, STARTER_CONFIG)?;
        let name = &entry.name;
        ensure!(
            args.alias.is_none() || !appender.has_server(name),
            "the config has a server named `{name}`"
        );
        if let Some(duplicate) =
            appender.find_duplicate_server(&entry.table).filter(|_| args.alias.is_none())
        {
            eprintln!("It is there already, as `{duplicate}`. For a second one, give --as NAME.");
            return Ok(ExitCode::SUCCESS);
        }
        let repository_comment = server.repository.iter().map(|url| format!("From {url}"));
        let variable_comments = entry
            .omitted_variables
            .iter()
            .map(|name| format!("It also asks for {name}, which is for you to judge and add."));
        appender.add_server(
            name,
            entry.table,
            &Vec::from_iter(repository_comment.chain(variable_comments)),
            entry.variables,
        )?;
        if !args.dry_run {
            print_line(appender.appended_text.trim())?;
        }
        import::apply_config_changes(appender, args.dry_run)
    })
    .await
}
