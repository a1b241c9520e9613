//! The tasks on the orders, in PostgreSQL and in a CSV file.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    agent::{Agent, Strategy},
    workspace::Workspace,
};

const MARCH_QUERY: &str = "select * from orders where ordered_on like '2026-03-%' order by id";

/// A model must see the columns before it can write a query.
async fn inspect_orders_table(agent: &mut Agent) {
    agent.find_tool("run a SQL query on PostgreSQL", "postgres__query").await;
    agent
        .call_in_sequence(&[("postgres__query", json!({ "sql": "select * from orders limit 1" }))])
        .await;
}

/// Returns a header row, and the values of each record.
fn to_rows(records: &[Value]) -> Vec<Value> {
    let header = records[0].as_object().unwrap().keys().cloned().collect();
    let rows = records.iter().map(|record| record.as_object().unwrap().values().cloned().collect());
    std::iter::once(header).chain(rows).collect()
}

pub async fn copy_rows_to_spreadsheet(agent: &mut Agent, workspace: &Workspace) {
    let path = workspace.resolve_path("output/march.xlsx");
    inspect_orders_table(agent).await;
    agent.find_tool("create a new spreadsheet", "excel__create_workbook").await;
    agent.find_tool("write rows to a spreadsheet", "excel__write_range").await;
    if agent.strategy == Strategy::Scripts {
        let code = format!(
            r#"const path = {path:?};
            const orders = await tools.call("mcp__postgres__query", {{ sql: "{MARCH_QUERY}" }});
            const rows = [Object.keys(orders[0]), ...orders.map(Object.values)];
            await tools.call("mcp__excel__create_workbook", {{ path }});
            return tools.call("mcp__excel__write_range", {{ path, sheet: "Sheet1", at: "A1", rows }});"#
        );
        agent.run_script(&code).await;
    } else {
        let records =
            agent.call_and_read_array("postgres__query", json!({ "sql": MARCH_QUERY })).await;
        agent.call_tool("excel__create_workbook", json!({ "path": path })).await;
        let arguments =
            json!({ "path": path, "sheet": "Sheet1", "at": "A1", "rows": to_rows(&records) });
        agent.call_tool("excel__write_range", arguments).await;
    }

    let march_orders =
        workspace.orders.iter().filter(|order| order.ordered_on.starts_with("2026-03"));
    let records: Vec<_> = march_orders.map(|order| json!(order)).collect();
    assert_eq!(records.len(), 496);
    let arguments = json!({ "path": path, "sheet": "Sheet1", "max_cells": 5_000 });
    let sheet = agent.call_uncounted("excel__read_range", arguments).await;
    // The server stores a date as a date, and may read it back with a time.
    let cells = sheet["structuredContent"]["values"].to_string().replace("T00:00:00", "");
    let expected = json!(to_rows(&records)).to_string();
    assert!(cells == expected, "{:.1000}", sheet.to_string());
}

pub async fn find_top_region(agent: &mut Agent, workspace: &Workspace) {
    inspect_orders_table(agent).await;
    let sql = "select region, sum(total_cents) from orders group by 1 order by 2 desc limit 1";
    let answer = agent.call_in_sequence(&[("postgres__query", json!({ "sql": sql }))]).await;

    let mut totals = BTreeMap::<_, u64>::new();
    for order in &workspace.orders {
        *totals.entry(order.region).or_default() += order.total_cents;
    }
    let (region, total) = totals.into_iter().max_by_key(|(_, total)| *total).unwrap();
    assert!(answer.contains(region) && answer.contains(&total.to_string()), "{answer}");
}

pub async fn sum_csv_column(agent: &mut Agent, workspace: &Workspace) {
    let path = workspace.resolve_path("orders.csv");
    agent.find_tool("query a CSV file with DuckDB", "duckdb__query").await;
    let build_call = |prefix: &str| {
        [("duckdb__query", json!({ "query": format!("{prefix} from '{}'", path.display()) }))]
    };
    agent.call_in_sequence(&build_call("describe select *")).await;
    let answer = agent.call_in_sequence(&build_call("select sum(total_cents)")).await;
    let expected: u64 = workspace.orders.iter().map(|order| order.total_cents).sum();
    assert!(answer.contains(&expected.to_string()), "{answer}");
}
