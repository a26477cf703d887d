//! Small integer keys in order of last use, with no allocation in the steady state.

/// A circular list. Node 0 is its head, key `k` is node `k + 1`, and an absent node points at itself.
#[derive(Default)]
pub(super) struct Recency {
    nodes: Vec<Node>,
}

#[derive(Clone, Copy)]
struct Node {
    older: usize,
    newer: usize,
}

impl Recency {
    /// Makes `key` the most recent.
    pub fn touch(&mut self, key: usize) {
        self.remove(key);
        let node = key + 1;
        let absent = (self.nodes.len()..=node).map(|own| Node { older: own, newer: own });
        self.nodes.extend(absent);
        let newest = std::mem::replace(&mut self.nodes[0].older, node);
        self.nodes[newest].newer = node;
        self.nodes[node] = Node { older: newest, newer: 0 };
    }

    pub fn remove(&mut self, key: usize) {
        let node = key + 1;
        let Some(&Node { older, newer }) = self.nodes.get(node) else { return };
        self.nodes[older].newer = newer;
        self.nodes[newer].older = older;
        self.nodes[node] = Node { older: node, newer: node };
    }

    pub fn oldest(&self) -> Option<usize> {
        self.nodes.first()?.newer.checked_sub(1)
    }
}
