//! Sorts a merged list, and gives the page and the columns of it that the caller has asked for, as RabbitMQ does.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::merge::Merger;
use super::request::Resource;

const DEFAULT_PAGE_SIZE: usize = 100;
/// The largest page that a broker serves.
const MAX_PAGE_SIZE: usize = 500;

/// The parameters of a request, in their order.
pub type Parameters = Vec<(String, String)>;

/// Why a page cannot be given: the `error` and the `reason` of a broker's answer.
pub type PagingError = (&'static str, String);

/// What a caller asks of a list, or of one object.
#[derive(Clone, Debug)]
pub struct ListQuery {
    merger: Merger,
    parameters: Parameters,
    /// The page's number and size.
    page: Option<(usize, usize)>,
}

fn field<'a>(item: &'a Value, dotted: &str) -> &'a Value {
    dotted.split('.').fold(item, |value, name| &value[name])
}

/// Orders values as a broker does, which takes a missing one for 0.
fn compare(one: &Value, other: &Value) -> Ordering {
    let rank = |value: &Value| match value {
        Value::Null | Value::Number(_) => (0, value.as_f64().unwrap_or_default()),
        Value::Bool(flag) => (1, u8::from(*flag).into()),
        _ => (2, 0.0),
    };
    let ((own, number), (others, other_number)) = (rank(one), rank(other));
    own.cmp(&others).then(number.total_cmp(&other_number)).then(one.as_str().cmp(&other.as_str()))
}

/// Removes from `value` whatever none of the dotted `columns` names.
fn keep_columns(value: &mut Value, columns: &[&str]) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| keep_columns(item, columns)),
        Value::Object(fields) => fields.retain(|name, value| {
            if columns.contains(&name.as_str()) {
                return true;
            }
            let inner: Vec<&str> =
                columns.iter().filter_map(|it| it.strip_prefix(name)?.strip_prefix('.')).collect();
            keep_columns(value, &inner);
            !inner.is_empty()
        }),
        _ => {}
    }
}

impl ListQuery {
    /// Reads a request's parameters.
    pub fn new(merger: Merger, parameters: Parameters) -> Result<Self, PagingError> {
        use Resource::{Exchanges, Queues, Running, Users, Vhosts};

        let mut this = Self { merger, parameters, page: None };
        let is_paged = matches!(merger.resource, Queues | Exchanges | Running | Users | Vhosts);
        if let Some(number) = this.get("page").filter(|_| is_paged) {
            let size = this.get("page_size").map_or(Ok(DEFAULT_PAGE_SIZE), str::parse);
            this.page = Some(match (number.parse(), size) {
                (Ok(number @ 1..), Ok(size @ 1..=MAX_PAGE_SIZE)) => (number, size),
                (Ok(number), Ok(size)) => {
                    return Err((
                        "invalid_pagination_parameters",
                        format!(
                            "Invalid pagination parameters: page number {number}, page size {size}"
                        ),
                    ));
                }
                _ => return Err(("bad_request", "Pagination parameters are invalid".into())),
            });
        }
        Ok(this)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    fn sorts(&self) -> impl Iterator<Item = &str> {
        self.get("sort").into_iter().flat_map(|all| all.split(',')).filter(|it| !it.is_empty())
    }

    /// Returns the parameters with which to ask a cluster for the whole list, or for the page `(number, size)` of it.
    pub fn for_cluster(&self, page: Option<(usize, usize)>) -> Parameters {
        let mut all = self.parameters.clone();
        all.retain(|(name, _)| name != "page" && name != "page_size");
        if let Some((_, columns)) = all.iter_mut().find(|(name, _)| name == "columns") {
            let needed = self.merger.resource.identity().iter().copied().chain(self.sorts());
            needed.for_each(|column| *columns += &format!(",{column}"));
        }
        let page = page.map(|(number, size)| [("page", number), ("page_size", size)]);
        all.extend(page.into_iter().flatten().map(|(name, it)| (name.to_owned(), it.to_string())));
        all
    }

    /// Returns the size of the pages in which to read the list, if it must be read in pages. Only a broker can run the
    /// filter by name, and it does so only for a page.
    pub fn filtered_page_size(&self) -> Option<usize> {
        self.page.and(self.get("name")).filter(|name| !name.is_empty()).map(|_| MAX_PAGE_SIZE)
    }

    /// Returns the parameters that list only the names of the queues, if those tell which queues are on the page. A
    /// broker takes many times as long to give the figures of all its queues.
    pub fn for_names(&self) -> Option<Parameters> {
        let is_by_name = self.sorts().all(|it| it == "name" || it == "vhost");
        let mut all = self.parameters.clone();
        all.retain(|(name, _)| name.starts_with("sort"));
        all.extend(
            [("columns", "name,vhost"), ("disable_stats", "true")]
                .map(|(name, it)| (name.into(), it.into())),
        );
        (self.merger.resource == Resource::Queues && self.page.is_some() && is_by_name)
            .then_some(all)
    }

    /// Returns the pages of a cluster that hold the items of `page`. `names` is its answer to [`Self::for_names`].
    pub fn pages_with(&self, page: &Value, names: &[Value]) -> BTreeSet<(usize, usize)> {
        let (items, size) =
            (page["items"].as_array().into_iter().flatten(), self.page.unzip().1.unwrap_or(1));
        let wanted: BTreeSet<_> =
            items.map(|it| (it["vhost"].as_str(), it["name"].as_str())).collect();
        let places = names
            .iter()
            .enumerate()
            .filter(|(_, it)| wanted.contains(&(it["vhost"].as_str(), it["name"].as_str())));
        places.map(|(place, _)| (place / size + 1, size)).collect()
    }

    /// Replaces the names on `page` with the whole items from the clusters' `lists`.
    pub fn fill_page(&self, page: &mut Value, lists: Vec<Vec<Value>>) {
        let names = page["items"].as_array().into_iter().flatten();
        let wanted: BTreeSet<_> = names.map(|it| self.merger.identity(it)).collect();
        let mut items = self.sorted(lists);
        items.retain(|item| wanted.contains(&self.merger.identity(item)));
        (page["item_count"], page["items"]) = (items.len().into(), items.into());
    }

    fn sorted(&self, lists: Vec<Vec<Value>>) -> Vec<Value> {
        let mut items = self.merger.merge_lists(lists);
        // Bindings and settings have orders of their own, which the first cluster has given them.
        if self.sorts().next().is_some()
            || !matches!(self.merger.resource, Resource::Bindings | Resource::Settings)
        {
            let fields: Vec<&str> = self.sorts().chain(["vhost", "name"]).collect();
            let is_reversed = self.get("sort_reverse") == Some("true");
            items.sort_by(|one, other| {
                let mut orders = fields.iter().map(|it| compare(field(one, it), field(other, it)));
                let order = orders.find(|it| it.is_ne()).unwrap_or(Ordering::Equal);
                if is_reversed { order.reverse() } else { order }
            });
        }
        items
    }

    /// Merges the clusters' `lists` into the list or the page for the caller. `unfiltered` is the length of the longest
    /// before a filter. Fails with a broker's reason if the page is out of range.
    pub fn merge(&self, lists: Vec<Vec<Value>>, unfiltered: usize) -> Result<Value, PagingError> {
        let items = self.sorted(lists);
        let (Some((number, size)), count) = (self.page, items.len()) else {
            return Ok(items.into());
        };
        let start = (number - 1).saturating_mul(size);
        if start > count {
            return Err((
                "page_out_of_range",
                format!("Page out of range, page: {number} page size: {size}, len: {count}"),
            ));
        }
        let items: Vec<Value> = items.into_iter().skip(start).take(size).collect();
        let mut page = json!({
            "total_count": count.max(unfiltered),
            "item_count": items.len(),
            "filtered_count": count,
            "page": number,
            "page_size": size,
            "page_count": count.div_ceil(size),
        });
        page["items"] = items.into();
        Ok(page)
    }

    /// Returns `answer` with only the columns that the caller has asked for.
    pub fn with_columns(&self, mut answer: Value) -> Value {
        if let Some(columns) = self.get("columns") {
            let items = match answer.get_mut("items").filter(|_| self.page.is_some()) {
                Some(items) => items,
                None => &mut answer,
            };
            keep_columns(items, &Vec::from_iter(columns.split(',')));
        }
        answer
    }
}
