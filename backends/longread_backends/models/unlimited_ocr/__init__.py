"""baidu/Unlimited-OCR: DeepEncoder and an MoE decoder with R-SWA, which parses many pages in one request."""
