//! The samples of one scrape.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter};
use prometheus_client::registry::Registry;

use self::Value::{Float, Integer};

#[derive(Clone, Copy, Debug)]
pub enum Value {
    Integer(u64),
    Float(f64),
}

/// A name, a type, a help text, and a function that reads the value. The encoder prefixes the name with `outboard_`, and
/// appends `_total` to a counter's.
pub type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> Option<Value>);
pub type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Family {
    name: &'static str,
    metric_type: MetricType,
    help: &'static str,
    samples: Vec<(Labels, Value)>,
}

#[derive(Debug, Default)]
pub struct MetricSet(Vec<Family>);

impl MetricSet {
    /// Adds each of `metrics`, with a sample for each of `items` that has a value for it.
    pub fn add<T>(&mut self, metrics: &[Metric<T>], items: &[T], get_labels: impl Fn(&T) -> Labels) {
        for &(name, metric_type, help, get_value) in metrics {
            let samples = items.iter().filter_map(|item| Some((get_labels(item), get_value(item)?))).collect();
            self.0.push(Family { name, metric_type, help, samples });
        }
    }

    pub fn encode_text(self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("outboard"), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("writing to a String cannot fail");
        text
    }
}

impl Collector for MetricSet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for &Family { name, metric_type, help, ref samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, metric_type)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match (metric_type, *value) {
                    (Counter, Integer(value)) => sample.encode_counter::<NoLabelSet, _, u64>(&value, None),
                    (Counter, Float(value)) => sample.encode_counter::<NoLabelSet, _, u64>(&value, None),
                    // A worker reports its own pinned memory, and the encoder fails on a gauge above `i64::MAX`.
                    (_, Integer(value)) => sample.encode_gauge(&i64::try_from(value).unwrap_or(i64::MAX)),
                    (_, Float(value)) => sample.encode_gauge(&value),
                }?;
            }
        }
        Ok(())
    }
}
