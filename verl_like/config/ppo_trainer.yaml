# Every default is in schema.py and sections/.
{}
