"""Does a transformer hold beliefs about cards that it cannot see?"""
