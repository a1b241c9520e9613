//! OceanBase and seekdb: a table with a full-text index and an HNSW index.
//! Only the table's name, which the gateway makes from a hash, is ever part of the SQL.

use std::{collections::HashMap, time::Duration};

use serde_json::json;
use sqlx::{
    AssertSqlSafe, Connection, MySqlConnection, QueryBuilder,
    mysql::{MySql, MySqlConnectOptions},
};

use super::indexed::{
    EmbeddingSpace, IndexDocument, ScoredCandidate, SearchBackend, format_index_name, parse_record,
    serialize_record,
};
use crate::{scoring::normalize_bm25, servers::ServerQuery, settings, terms::remove_stop_words};

/// Bounds work that continues after the search that started it has timed out.
const QUERY_TIMEOUT: Duration = Duration::from_mins(2);

pub struct OceanBaseBackend(MySqlConnectOptions);

fn get_table_name(space: Option<&EmbeddingSpace>) -> String {
    format_index_name("mcp_servers", space)
}

/// Sanitized labels have no line breaks, so one line is exactly one label.
fn format_label_line(kind: char, label: &str) -> String {
    format!("\n{kind}{}\n", label.to_lowercase())
}

fn push_filters(sql: &mut QueryBuilder<MySql>, query: &ServerQuery) {
    for (kind, labels) in [('c', &query.categories), ('t', &query.tags)]
        .into_iter()
        .filter(|(_, labels)| !labels.is_empty())
    {
        sql.push(" AND (FALSE");
        for label in labels {
            sql.push(" OR INSTR(labels, ").push_bind(format_label_line(kind, label)).push(") > 0");
        }
        sql.push(")");
    }
}

impl OceanBaseBackend {
    pub fn new(settings: &settings::OceanBase) -> Self {
        let options = MySqlConnectOptions::new()
            .host(settings.host.as_deref().unwrap_or("localhost"))
            .port(settings.port);
        let options = options.username(&settings.user).database(&settings.database);
        let options = settings
            .password
            .iter()
            .fold(options, |options, password| options.password(password.expose()));
        Self(settings.socket.iter().fold(options, |options, socket| options.socket(socket)))
    }

    /// Searches are rare, so each has a connection of its own, and a failure to connect names its cause.
    async fn run_with_connection<T, F>(
        &self,
        work: impl FnOnce(MySqlConnection) -> F,
    ) -> Result<T, String>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        let result = tokio::time::timeout(QUERY_TIMEOUT, async {
            work(MySqlConnection::connect_with(&self.0).await?).await
        });
        result
            .await
            .map_err(|_| "it did not answer")?
            .map_err(|error| format!("{:.300}", error.to_string()))
    }

    async fn fetch_scored_candidates(
        &self,
        mut sql: QueryBuilder<MySql>,
    ) -> Result<Vec<ScoredCandidate>, String> {
        let rows: Vec<(String, f64)> = self
            .run_with_connection(
                |mut db| async move { sql.build_query_as().fetch_all(&mut db).await },
            )
            .await?;
        Ok(rows
            .into_iter()
            .filter_map(|(record, score)| Some((parse_record(&record)?, score as f32)))
            .collect())
    }

    async fn execute_statement(&self, mut sql: QueryBuilder<MySql>) -> Result<(), String> {
        self.run_with_connection(
            |mut db| async move { sql.build().execute(&mut db).await.map(drop) },
        )
        .await
    }
}

impl SearchBackend for OceanBaseBackend {
    async fn open_index(
        &self,
        space: Option<&EmbeddingSpace>,
    ) -> Result<HashMap<String, String>, String> {
        let vectors = space.map(|EmbeddingSpace { dimensions, .. }| {
            format!(", embedding VECTOR({dimensions}), VECTOR INDEX by_vector (embedding) WITH (distance=cosine, type=hnsw, lib=vsag)")
        });
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {} (id VARCHAR(32) PRIMARY KEY, digest VARCHAR(32), record MEDIUMTEXT, labels TEXT, \
             words TEXT, FULLTEXT INDEX by_words (words){})",
            get_table_name(space),
            vectors.unwrap_or_default()
        );
        self.run_with_connection(move |mut db| async move {
            sqlx::raw_sql(AssertSqlSafe(create)).execute(&mut db).await?;
            let digests = sqlx::query_as(AssertSqlSafe(format!(
                "SELECT id, digest FROM {}",
                get_table_name(space)
            )));
            Ok(digests.fetch_all(&mut db).await?.into_iter().collect())
        })
        .await
    }

    async fn write_documents(
        &self,
        space: Option<&EmbeddingSpace>,
        documents: &[IndexDocument<'_>],
    ) -> Result<(), String> {
        let embedding = if space.is_some() { ", embedding" } else { "" };
        let mut sql = QueryBuilder::new(format!(
            "REPLACE INTO {} (id, digest, record, labels, words{embedding}) ",
            get_table_name(space)
        ));
        sql.push_values(documents, |mut row, IndexDocument { id, digest, server, vector }| {
            let labels = [('c', &server.categories), ('t', &server.tags)].into_iter();
            let labels: String = labels
                .flat_map(|(kind, labels)| {
                    labels.iter().map(move |label| format_label_line(kind, label))
                })
                .collect();
            let words = format!(
                "{} {} {}",
                server.get_short_name().replace('-', " "),
                server.description,
                server.tags.join(" ")
            );
            row.push_bind(id)
                .push_bind(digest)
                .push_bind(serialize_record(server))
                .push_bind(labels)
                .push_bind(words);
            if space.is_some() {
                row.push_bind(vector.map(|vector| json!(vector).to_string()));
            }
        });
        self.execute_statement(sql).await
    }

    async fn delete_documents(
        &self,
        space: Option<&EmbeddingSpace>,
        ids: &[String],
    ) -> Result<(), String> {
        let mut sql =
            QueryBuilder::new(format!("DELETE FROM {} WHERE FALSE", get_table_name(space)));
        for id in ids {
            sql.push(" OR id = ").push_bind(id);
        }
        self.execute_statement(sql).await
    }

    async fn search_by_keywords(
        &self,
        space: Option<&EmbeddingSpace>,
        query: &ServerQuery,
    ) -> Result<Vec<ScoredCandidate>, String> {
        let words = remove_stop_words(&query.text);
        let mut sql = QueryBuilder::new("SELECT record, MATCH(words) AGAINST(");
        sql.push_bind(&words)
            .push(format!(") score FROM {} WHERE MATCH(words) AGAINST(", get_table_name(space)))
            .push_bind(&words)
            .push(")");
        push_filters(&mut sql, query);
        sql.push(format!(" ORDER BY score DESC LIMIT {}", ServerQuery::MAX_RESULTS));
        let found = self.fetch_scored_candidates(sql).await?;
        let best = found.first().map_or(0.0, |(_, score)| *score);
        Ok(found.into_iter().map(|(server, score)| (server, normalize_bm25(score, best))).collect())
    }

    async fn search_by_vector(
        &self,
        space: &EmbeddingSpace,
        query: &ServerQuery,
        vector: &[f32],
    ) -> Result<Vec<ScoredCandidate>, String> {
        let mut sql = QueryBuilder::new("SELECT record, 1 - cosine_distance(embedding, ");
        let vector = json!(vector).to_string();
        sql.push_bind(&vector)
            .push(format!(") FROM {} WHERE embedding IS NOT NULL", get_table_name(Some(space))));
        push_filters(&mut sql, query);
        sql.push(" ORDER BY cosine_distance(embedding, ")
            .push_bind(&vector)
            .push(format!(") APPROXIMATE LIMIT {}", ServerQuery::MAX_RESULTS));
        self.fetch_scored_candidates(sql).await
    }
}
