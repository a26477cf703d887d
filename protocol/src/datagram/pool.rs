/// Packet buffers that all peers share, so that an idle one holds none.
pub(super) struct Pool {
    spare: Vec<Vec<u8>>,
    limit: usize,
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        Self { spare: Vec::new(), limit }
    }

    /// An empty buffer.
    pub fn get(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_default()
    }

    pub fn put(&mut self, mut buffer: Vec<u8>) {
        if self.spare.len() < self.limit {
            buffer.clear();
            self.spare.push(buffer);
        }
    }
}
