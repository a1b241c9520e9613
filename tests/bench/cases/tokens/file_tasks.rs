//! The tasks on a Git repository and its files.

use serde_json::json;

use super::{
    agent::{Agent, Strategy},
    workspace::{Workspace, run_git},
};

const SHORT_HASH_LENGTH: usize = 7;

pub async fn find_commits_that_touch_tests(agent: &mut Agent, workspace: &Workspace) {
    let repository = workspace.resolve_path("repo");
    agent.find_tool("list recent git commits", "git__git_log").await;
    agent.find_tool("show the changes of a commit", "git__git_show").await;
    let answer: Vec<String> = if agent.strategy == Strategy::Scripts {
        let code = format!(
            r#"const repo_path = {repository:?};
            const log = await tools.call("mcp__git__git_log", {{ repo_path, max_count: 50 }});
            const hashes = [];
            for (const revision of log.match(/\b[0-9a-f]{{40}}\b/g)) {{
                const diff = await tools.call("mcp__git__git_show", {{ repo_path, revision }});
                if (/^(---|\+\+\+) ([ab]\/)?tests\//m.test(diff)) hashes.push(revision.slice(0, 7));
            }}
            return hashes;"#
        );
        serde_json::from_str(&agent.run_script(&code).await).unwrap()
    } else {
        let arguments = json!({ "repo_path": repository, "max_count": 50 });
        let log = agent.call_and_grep("git__git_log", arguments, "^Commit: ", 50).await;
        let mut hashes = Vec::new();
        for hash in log.lines().filter_map(|line| line.strip_prefix("Commit: ")) {
            let revision = &hash[..SHORT_HASH_LENGTH];
            let arguments = json!({ "repo_path": repository, "revision": revision });
            let pattern = r"^(---|\+\+\+) [ab]/tests/";
            let diff = agent.call_and_grep("git__git_show", arguments, pattern, 1).await;
            if diff
                .lines()
                .any(|line| line.starts_with("--- a/tests/") || line.starts_with("+++ b/tests/"))
            {
                hashes.push(revision.into());
            }
        }
        hashes
    };

    let touches_tests = |hash: &&str| {
        let paths = run_git(&repository, &["show", "--name-only", "--format=", hash]);
        paths.lines().any(|path| path.starts_with("tests/"))
    };
    let log = run_git(&repository, &["log", "-50", "--format=%H"]);
    let expected: Vec<_> =
        log.lines().filter(touches_tests).map(|hash| &hash[..SHORT_HASH_LENGTH]).collect();
    assert_eq!(answer, expected);
}

pub async fn find_docs_that_mention_word(agent: &mut Agent, workspace: &Workspace) {
    let docs = workspace.resolve_path("repo/docs");
    agent.find_tool("find files by name in a directory", "files__search_files").await;
    agent.find_tool("read several files", "files__read_multiple_files").await;
    let mut answer: Vec<String> = if agent.strategy == Strategy::Scripts {
        let code = format!(
            r#"const found = await tools.call("mcp__files__search_files", {{ path: {docs:?}, pattern: "*.md" }});
            const names = [];
            for (const path of found.content.split("\n")) {{
                const file = await tools.call("mcp__files__read_multiple_files", {{ paths: [path] }});
                if (/landlock/i.test(file.content)) names.push(path.split("/").pop());
            }}
            return names;"#
        );
        serde_json::from_str(&agent.run_script(&code).await).unwrap()
    } else {
        let found = agent
            .call_tool("files__search_files", json!({ "path": docs, "pattern": "*.md" }))
            .await;
        let arguments = json!({ "paths": found.lines().collect::<Vec<_>>() });
        let text = agent
            .call_and_grep("files__read_multiple_files", arguments, r"\.md:$|landlock", 100)
            .await;
        // Each file's text follows a line with its path.
        let path_prefix = format!("{}/", docs.display());
        let sections = text.split(&path_prefix).skip(1);
        let matches = sections.filter(|section| section.to_lowercase().contains("landlock"));
        matches.map(|section| section.split_once(':').unwrap().0.into()).collect()
    };
    answer.sort();
    assert_eq!(answer, run_git(&docs, &["grep", "-il", "landlock"]).lines().collect::<Vec<_>>());
}
