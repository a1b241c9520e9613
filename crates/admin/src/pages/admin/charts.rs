//! Time series charts, as SVG.

use maud::{Markup, html};

const CHART_HEIGHT: f64 = 100.0;

pub struct ChartSeries<'a> {
    pub name: &'a str,
    /// A class in `console.css`.
    pub css_class: &'a str,
    pub values: Vec<f64>,
}

/// Draws later series in front of earlier ones. `range_label` names the time range.
pub fn render_bar_chart(
    title: &str,
    range_label: &str,
    series_list: &[ChartSeries<'_>],
    format_value: fn(f64) -> String,
) -> Markup {
    let maximum = series_list
        .iter()
        .flat_map(|series| &series.values)
        .fold(0.0, |maximum: f64, value| maximum.max(*value));
    let bucket_count = series_list[0].values.len();
    let format_tooltip = |index: usize| {
        series_list
            .iter()
            .map(|series| format!("{}: {}", series.name, format_value(series.values[index])))
            .collect::<Vec<_>>()
            .join("\n")
    };
    html! {
        section.card.chart {
            div.heading { h2 { (title) } @if series_list.len() > 1 { @for series in series_list { span class={ "legend " (series.css_class) } { (series.name) } } } }
            @if maximum > 0.0 {
                div.axis { span { (format_value(maximum)) } }
                svg viewBox={ "0 0 " (bucket_count) " " (CHART_HEIGHT) } preserveAspectRatio="none" role="img" aria-label={ (title) ", at most " (format_value(maximum)) } {
                    @for index in 0..bucket_count {
                        g {
                            title { (format_tooltip(index)) }
                            @for series in series_list.iter().filter(|series| series.values[index] > 0.0) {
                                @let height = (series.values[index] / maximum * CHART_HEIGHT).max(1.5);
                                rect class=(series.css_class) x={ (index) ".1" } y=(format!("{:.1}", CHART_HEIGHT - height)) width="0.8" height=(format!("{height:.1}")) {}
                            }
                        }
                    }
                }
                div.axis { span { (range_label) " ago" } span { "now" } }
            } @else { p.empty { "None in this time." } }
        }
    }
}
